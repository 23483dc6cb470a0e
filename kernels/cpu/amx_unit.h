// The unit for bf16 on a Xeon's matrix registers (AMX). See vector_unit.h.
//
// It reads whole tiles, so `inner` is filled up with zeros to a multiple of kStep, and there must be memory behind the
// left operand's rows up to one as well. The instructions are written out, since SYCL has no name for tiles of this
// shape in code that is compiled ahead of time.
#pragma once

#include "../common/tile_mask.h"
#include "tensor.h"

namespace ra::cpu {

struct AmxUnit {
  static constexpr int kPerCell = 2, kStep = kLanes * kPerCell;
  static constexpr Blocks kBlocks = kAmxBlocks;
  static_assert(kLanes == 16 && kPanel == kStep, "a tile is 16 x 16 cells, and a product is 2 x 2 tiles");

  struct Claim {
    RA_INLINE Claim() {
      constexpr int kTiles = 8, kWidthsAt = 16, kHeightsAt = 48;
      alignas(kCacheLine) uint8_t shapes[kCacheLine] = {1};  // the first byte names this layout
      for (int tile = 0; tile < kTiles; ++tile)
        shapes[kWidthsAt + 2 * tile] = sizeof(Floats), shapes[kHeightsAt + tile] = kLanes;
      asm volatile("ldtilecfg (%0)" ::"r"(address(shapes)) : "memory");
    }
    RA_INLINE ~Claim() { asm volatile("tilerelease"); }  // or else each switch of threads would save 8 KiB more
  };

  RA_INLINE static void read(const Tensor& tensor, Token token, float* row) { tensor.copy_halves(token, row); }

  RA_INLINE static void read(const Tensor& tensor, Token token, int count, Rows rows) {
    for (int row = 0; row < count; ++row, ++token.index) read(tensor, token, rows.row(row));
    clear_rows(rows, {count, round_up(count, kStep)}, tensor.head_dim());
  }

  class Columns {
    static constexpr int kStride = kMaskTile / kPerCell;

   public:
    RA_INLINE Matrix<kStride> pack(Rows rows, int count, int head_dim) {
      const Matrix<kStride> columns = storage_.view();
      for (int token = 0; token < count; token += kStep)
        for (int part = 0; part < padded(head_dim) / kLanes; ++part) {
          Floats square[kLanes];
          RA_UNROLL
          for (int cell = 0; cell < kLanes; ++cell) square[cell] = pair(rows.from(token + cell * kPerCell), 1, part);
          transpose(square);
          RA_UNROLL
          for (int line = 0; line < kLanes; ++line) columns.vector(part * kLanes + line, token / kStep) = square[line];
        }
      return columns;
    }

   private:
    Storage<kMaxHeadDim, kStride> storage_;
  };

  RA_INLINE static void to_right(Panel panel, int rows) {
    clear_panel(panel, {rows, round_up(rows, kStep)});
    for (int row = 0; row < round_up(rows, kStep); row += kPerCell) {
      RA_UNROLL
      for (int part = 0; part < kPanelVectors; ++part)
        panel.vector(row / kPerCell, part) = round_and_pair(panel.vector(row, part), panel.vector(row + 1, part));
    }
  }

  // The order along `inner` is free, so these two pair a token with the one on the same lane of the next vector.
  RA_INLINE static void lanes_to_left(const float* results, float* row) {
    const Floats* parts = reinterpret_cast<const Floats*>(results);
    *reinterpret_cast<Floats*>(row) = round_and_pair(parts[0], parts[1]);
  }

  RA_INLINE static void lanes_to_right(Rows tokens, Rows right, int head_dim) {
    for (int row = 0; row < kLanes; ++row)
      for (int part = 0; part < padded(head_dim) / kLanes; ++part)
        right.vector(row, part) = pair(tokens.from(row), kLanes, part);
  }

  // Tiles 0 to 3 hold the sums of kPanel rows. They are emitted while the next are made, so both units have work.
  template <int kLeftStride, int kRightStride, class Emit>
  RA_INLINE static void product(Matrix<kLeftStride> left, Matrix<kRightStride> right, int rows, int inner,
                                Lookahead& ahead, Emit emit) {
    Storage<kPanel, kPanel> storage;
    const Panel sums = storage.view();
    for (int first = 0; first - kPanel < rows; first += kPanel) {
      if (first < rows) {
        asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" :);
        for (int cell = 0; cell * kPerCell < inner; cell += kLanes) {
          add_product(left.from(first, cell), right.from(cell));
          ahead.fetch_a_row();
        }
      }
      for (int row = most(first - kPanel, 0); row < least(first, rows); ++row) {
        RA_UNROLL
        for (int part = 0; part < kPanelVectors; ++part) emit(row, part, sums.vector(row - (first - kPanel), part));
      }
      if (first < rows) store(sums);
    }
  }

 private:
  static constexpr uint32_t kHalfBits = 16;
  typedef HalfWords AnyHalves __attribute__((may_alias));

  RA_INLINE static uint64_t address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

  // kLanes elements of the first row of bf16, each with the one that is `distance` rows below it.
  RA_INLINE static Floats pair(Rows rows, int distance, int part) {
    const auto widened = [=](int row) RA_INLINE_LAMBDA {
      return __builtin_convertvector(reinterpret_cast<const AnyHalves*>(rows.row(row))[part], Words);
    };
    return Floats(widened(0) | widened(distance) << kHalfBits);
  }

  // To nearest, with ties away from zero.
  RA_INLINE static Floats round_and_pair(Floats first, Floats second) {
    constexpr uint32_t kHalfStep = 1u << (kHalfBits - 1);
    return Floats((Words(first) + kHalfStep) >> kHalfBits | ((Words(second) + kHalfStep) & ~0u << kHalfBits));
  }

  template <int kLeftStride, int kRightStride>
  RA_INLINE static void add_product(Matrix<kLeftStride> left, Matrix<kRightStride> right) {
    asm volatile(
        "tileloadd (%0,%4,1), %%tmm4\n"
        "tileloadd (%2,%5,1), %%tmm6\n"
        "tdpbf16ps %%tmm6, %%tmm4, %%tmm0\n"
        "tileloadd (%3,%5,1), %%tmm7\n"
        "tdpbf16ps %%tmm7, %%tmm4, %%tmm1\n"
        "tileloadd (%1,%4,1), %%tmm5\n"
        "tdpbf16ps %%tmm6, %%tmm5, %%tmm2\n"
        "tdpbf16ps %%tmm7, %%tmm5, %%tmm3" ::"r"(address(left.data)),
        "r"(address(left.row(kLanes))), "r"(address(right.data)), "r"(address(right.data + kLanes)),
        "r"(uint64_t(kLeftStride * sizeof(float))), "r"(uint64_t(kRightStride * sizeof(float)))
        : "memory");
  }

  RA_INLINE static void store(Panel sums) {
    asm volatile(
        "tilestored %%tmm0, (%0,%2,1)\n"
        "tilestored %%tmm1, 64(%0,%2,1)\n"
        "tilestored %%tmm2, (%1,%2,1)\n"
        "tilestored %%tmm3, 64(%1,%2,1)" ::"r"(address(sums.data)),
        "r"(address(sums.row(kLanes))), "r"(uint64_t(kPanel * sizeof(float)))
        : "memory");
  }
};

}  // namespace ra::cpu
