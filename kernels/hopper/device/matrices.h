// Matrices in shared memory and in a warp group's registers, and their products.
#pragma once

#include <type_traits>

#include "ptx.h"
#include "threads.h"
#include "wgmma.h"

namespace ra::hopper {

constexpr int kMmaDepth = 16;  // the inner size of one matrix instruction
constexpr int kPanelRowBytes = kPanelColumns * kElementBytes;
constexpr int kWarpRows = 16;   // each warp holds 16 of a product's rows,
constexpr int kThreadRows = 2;  // each thread parts of two, 8 apart,
constexpr int kRowLanes = 4;    // and four neighbouring lanes share a row

RA_INLINE int row_in_group(int row) { return warp_in_group() * kWarpRows + lane_index() / kRowLanes + row * kChunk; }

// A thread holds two neighbouring columns in every 8. Its `slot`th column is first_column() + column_offset(slot).
RA_INLINE int first_column() { return lane_index() % kRowLanes * 2; }
RA_INLINE constexpr int column_offset(int slot) { return slot / 2 * kChunk + slot % 2; }

// A tile mask's bits for `kColumns` of a row.
template <int kColumns>
struct MaskWords {
  static constexpr int kCount = kColumns / kWordBits;
  Vector<uint32_t, kCount> words;

  static RA_INLINE MaskWords from(const uint32_t* row, uint32_t column) {
    return *reinterpret_cast<const MaskWords*>(row + (kColumns < kMaskTile ? column % kMaskTile / kWordBits : 0));
  }
};

// One bit for each of a thread's slots in a row: whether its column is seen. Testing bits takes a third of the
// instructions that comparing columns does.
template <int kColumns>
class SlotMask {
 public:
  SlotMask() = default;
  RA_INLINE explicit SlotMask(Range kept) : bits_(slots_before(kept.end) & ~slots_before(kept.begin)) {}
  // A thread has two bits in each byte of a word. Those of the next word go beside them.
  RA_INLINE explicit SlotMask(MaskWords<kColumns> row) {
    RA_UNROLL for (int word = 0; word < row.kCount; ++word) {
      bits_ |= (row.words[word] >> first_column() & 0x03030303) << 2 * word;
    }
  }
  // Keeps the compiler from taking the bits apart sooner, into a register each.
  RA_INLINE void pin() { asm volatile("" : "+r"(bits_)); }
  RA_INLINE bool has(int slot) const {
    const int bit = kMasked ? column_offset(slot) % kWordBits + column_offset(slot) / kWordBits * 2 : slot;
    return uint32_t(bits_ >> bit / 32 * 32) & 1u << bit % 32;
  }

 private:
  using Bits = std::conditional_t<(kMasked || kColumns / kRowLanes < 32), uint32_t, uint64_t>;

  static RA_INLINE Bits slots_before(int column) {
    const uint32_t offset = clamp(column - first_column(), 0, kColumns);
    return (Bits(1) << (offset / kChunk * 2 + (offset % kChunk < 2 ? offset % kChunk : 2))) - 1;
  }

  Bits bits_ = 0;
};

// 64 x kColumns in fp32, the result of a product.
template <int kColumns>
struct Accumulator {
  static constexpr int kSlots = kColumns / kRowLanes;
  float values[kThreadRows * kSlots];

  RA_INLINE float& at(int row, int slot) { return values[slot / 2 * 4 + row * 2 + slot % 2]; }

  RA_INLINE void clear() { RA_UNROLL for (float& value : values) value = 0; }
  RA_INLINE void scale_row(int row, float factor) {
    RA_UNROLL for (int slot = 0; slot < kSlots; ++slot) at(row, slot) *= factor;
  }
  RA_INLINE void multiply_by(const Accumulator& factors) {
    RA_UNROLL for (int index = 0; index < kThreadRows * kSlots; ++index) values[index] *= factors.values[index];
  }
  // Sets the columns of a row that lie outside the mask. A select, since what is there may be infinite or NaN.
  RA_INLINE void fill_outside(int row, SlotMask<kColumns> mask, float filler) {
    RA_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      if (!mask.has(slot)) at(row, slot) = filler;
    }
  }

  // The compiler does not know that products run in the background. This keeps it from moving uses across a wait.
  RA_INLINE void pin() { RA_UNROLL for (float& value : values) asm volatile("" : "+f"(value)::"memory"); }
  // Claims the registers for a product that overwrites them, at no cost.
  RA_INLINE void reserve() { RA_UNROLL for (float& value : values) asm volatile("" : "=f"(value)); }
};

// 64 x kColumns in the input's dtype, the left side of a product.
template <int kColumns>
struct RegisterOperand {
  static_assert(kColumns % kMmaDepth == 0);
  static constexpr int kSteps = kColumns / kMmaDepth, kStepPairs = 4;
  Pair pairs[kColumns / kRowLanes];

  // A narrower source leaves the other columns undefined.
  template <int kSourceColumns>
  RA_INLINE void round_from(const Accumulator<kSourceColumns>& source) {
    RA_UNROLL for (int pair = 0; pair < kSourceColumns / kRowLanes; ++pair) {
      pairs[pair] = ptx::pack(source.values[2 * pair], source.values[2 * pair + 1]);
    }
  }
};

// One side of a product in shared memory. The sum runs along the tile's columns, or along its rows if transposed.
template <bool kTransposed, int kPanelBytes>
struct SharedOperand {
  static constexpr int kUnit = 16;  // descriptors count 16 bytes
  uint32_t descriptor;

  RA_INLINE explicit SharedOperand(uint32_t offset)
      : descriptor((ptx::kSharedStart + offset) / kUnit + ((kTransposed ? kPanelBytes / kUnit : 1) << 16)) {}

  static RA_INLINE constexpr int offset(int step) {
    const int depth = step * kMmaDepth;
    if (kTransposed) return depth * kPanelRowBytes / kUnit;
    return (depth / kPanelColumns * kPanelBytes + depth % kPanelColumns * kElementBytes) / kUnit;
  }
};

// Panels of 64 columns. Within a row of a panel, the 16-byte piece `p` lies at `p ^ row % 8`, which spreads the banks.
template <int kRows, int kColumns>
class alignas(kChunk* kPanelRowBytes) SharedTile {
 public:
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns), kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % kChunk == 0);

  RA_INLINE void load(const TensorMap* map, int batch, int token, int head, ptx::Barrier& done,
                      ptx::CachePolicy policy = ptx::CachePolicy::kNormal) {
    RA_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(panels_[panel], map, panel * kPanelColumns, head, token, batch, done, policy);
    }
  }

  // This work-group's share of the rows, to all of the cluster.
  RA_INLINE void multicast(const TensorMap* map, int batch, int token, int head, ptx::Barrier& done) {
    const int row = ptx::cluster_rank() * (kRows / kClusterSize);
    RA_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_multicast(panels_[panel] + row * kPanelRowBytes, map, panel * kPanelColumns, head, token + row, batch,
                         done);
    }
  }

  static RA_INLINE void prefetch(const TensorMap* map, int batch, int token, int head) {
    RA_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_prefetch(map, panel * kPanelColumns, head, token, batch);
    }
  }

  RA_INLINE auto rows_from(int row) const {
    return SharedOperand<false, kPanelBytes>(ptx::shared_offset(this) + offset(row, 0));
  }
  RA_INLINE auto columns_from(int column) const {
    return SharedOperand<true, kPanelBytes>(ptx::shared_offset(this) + offset(0, column) +
                                            column % kPanelColumns * kElementBytes);
  }

  // The source's 64 rows become the panel that starts at `column`, and its columns the rows from `first_row`.
  template <int kSourceColumns>
  RA_INLINE void write_transposed(int first_row, int column, const RegisterOperand<kSourceColumns>& source) {
    const uint32_t start = transposed_address(first_row, column);
    RA_UNROLL for (int step = 0; step < source.kSteps; ++step) {
      ptx::store_matrices_transposed(start + step * kStepBytes, source.pairs + step * source.kStepPairs);
    }
  }

  // What write_transposed(0, 0) wrote.
  RA_INLINE Accumulator<kRows> read_transposed() const {
    const uint32_t start = transposed_address(0, 0);
    RegisterOperand<kRows> rounded;
    RA_UNROLL for (int step = 0; step < rounded.kSteps; ++step) {
      ptx::load_matrices_transposed(start + step * kStepBytes, rounded.pairs + step * rounded.kStepPairs);
    }
    Accumulator<kRows> result;
    RA_UNROLL for (int pair = 0; pair < kRows / kRowLanes; ++pair) {
      result.values[2 * pair] = ptx::widen(Element(rounded.pairs[pair]));
      result.values[2 * pair + 1] = ptx::widen_high(rounded.pairs[pair]);
    }
    return result;
  }

 private:
  static constexpr int kStepBytes = kMmaDepth * kPanelRowBytes;

  RA_INLINE uint32_t transposed_address(int first_row, int column) const {
    const uint32_t lane = lane_index(), row = first_row + lane / kWarpRows * kChunk + lane % kChunk;
    return ptx::shared_address(this) + offset(row, column) + swizzled(warp_in_group() * 2 + lane / kChunk % 2);
  }
  // The start of a row in the panel that holds `column`.
  static RA_INLINE uint32_t offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kPanelRowBytes;
  }
  // For a row that equals the lane's index modulo 8.
  static RA_INLINE uint32_t swizzled(uint32_t piece) { return (piece ^ lane_index() % kChunk) * kVectorBytes; }

  char panels_[kPanels][kPanelBytes];
};

enum class Sum { kOverwrite, kAdd };

// These start a product. It ends at the wait that follows its commit.
template <int kDepth, int kColumns, bool kLeftTransposed, int kLeftBytes, bool kRightTransposed, int kRightBytes>
RA_INLINE void mma(Accumulator<kColumns>& result, SharedOperand<kLeftTransposed, kLeftBytes> left,
                   SharedOperand<kRightTransposed, kRightBytes> right, Sum sum) {
  RA_UNROLL for (int step = 0; step < kDepth / kMmaDepth; ++step) {
    ptx::wgmma<kLeftTransposed, kRightTransposed>(result.values, left.descriptor, left.offset(step), right.descriptor,
                                                  right.offset(step), step > 0 || sum == Sum::kAdd);
  }
}

template <int kDepth, int kColumns, int kLeftColumns, bool kRightTransposed, int kRightBytes>
RA_INLINE void mma(Accumulator<kColumns>& result, const RegisterOperand<kLeftColumns>& left,
                   SharedOperand<kRightTransposed, kRightBytes> right, Sum sum) {
  RA_UNROLL for (int step = 0; step < kDepth / kMmaDepth; ++step) {
    ptx::wgmma<kRightTransposed>(result.values, left.pairs + step * left.kStepPairs, right.descriptor,
                                 right.offset(step), step > 0 || sum == Sum::kAdd);
  }
}

}  // namespace ra::hopper
