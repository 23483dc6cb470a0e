// A unit multiplies packed matrices, and says how to pack them. This one uses the vector registers, in fp32.
//
// A product is left [rows, inner] times right [inner, kPanel]. Matrices are made of 32-bit cells, and a cell holds
// kPerCell neighbours along `inner`. Results are always fp32.
#pragma once

#include "tensor.h"

namespace ra::cpu {

struct VectorUnit {
  static constexpr int kPerCell = 1;
  static constexpr int kStep = 1;  // a part of a packed block may begin at any multiple of this many tokens
  static constexpr Blocks kBlocks = kVectorBlocks;

  // A thread holds one while it multiplies.
  struct Claim {};

  // A token, as a row of a left operand. Transposed cell by cell, a panel of them is a right operand.
  RA_INLINE static void read(const Tensor& tensor, Token token, float* row) { tensor.read(token, row); }
  RA_INLINE static void read(const Tensor& tensor, Token first, int count, Rows rows) {
    tensor.read(first, count, rows);
  }

  // Rows that `read` filled, as a left operand whose `inner` is the tokens.
  struct Columns {
    RA_INLINE Transposed<kRowStride> pack(Rows rows, int, int) { return rows.transposed(); }
  };

  // Makes rows of fp32 results into a right operand, in place.
  RA_INLINE static void to_right(Panel, int) {}

  // A panel of tokens as `inner`: one row of fp32 results for the left operand, and what `read` filled for the right.
  RA_INLINE static void lanes_to_left(const float* results, float* row) {
    RA_UNROLL
    for (int part = 0; part < kPanelVectors; ++part)
      reinterpret_cast<Floats*>(row)[part] = reinterpret_cast<const Floats*>(results)[part];
  }

  RA_INLINE static void lanes_to_right(Rows tokens, Rows right, int head_dim) {
    for (int row = 0; row < kPanel; ++row)
      for (int part = 0; part < padded(head_dim) / kLanes; ++part) right.vector(row, part) = tokens.vector(row, part);
  }

  // Each vector of the result goes to emit(row, part, vector).
  template <class Left, class Right, class Emit>
  RA_INLINE static void product(Left left, Right right, int rows, int inner, Lookahead& ahead, Emit emit) {
    // A third of the registers cannot hide the latency of the sums, so four thirds are done as two and two.
    constexpr int kThird = kProductRows / 3;
    int row = 0;
    for (; rows - row >= kProductRows && rows - row != 4 * kThird; row += kProductRows)
      product_rows<kProductRows>(left, right, row, inner, ahead, emit);
    for (; rows - row >= 2 * kThird; row += 2 * kThird) product_rows<2 * kThird>(left, right, row, inner, ahead, emit);
    for (; rows - row >= kThird; row += kThird) product_rows<kThird>(left, right, row, inner, ahead, emit);
    for (; row < rows; ++row) product_rows<1>(left, right, row, inner, ahead, emit);
  }

 private:
  template <int kRows, class Left, class Right, class Emit>
  RA_INLINE static void product_rows(Left left, Right right, int first_row, int inner, Lookahead& ahead, Emit emit) {
    ahead.fetch_a_row();
    Floats sums[kRows][kPanelVectors];
    RA_UNROLL
    for (int sum = 0; sum < kRows * kPanelVectors; ++sum) sums[sum / kPanelVectors][sum % kPanelVectors] = Floats{};
    left = left.from(first_row, 0);
    _Pragma("GCC unroll 2") for (int step = 0; step < inner; ++step) {
      Floats vectors[kPanelVectors];
      RA_UNROLL
      for (int part = 0; part < kPanelVectors; ++part) vectors[part] = right.vector(0, part);
      RA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats factor = splat(left(row, 0));
        RA_UNROLL
        for (int part = 0; part < kPanelVectors; ++part) sums[row][part] += factor * vectors[part];
      }
      left = left.from(0, 1);
      right = right.from(1);
    }
    RA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      RA_UNROLL
      for (int part = 0; part < kPanelVectors; ++part) emit(first_row + row, part, sums[row][part]);
    }
  }
};

}  // namespace ra::cpu
