// Packed matrices, and what the passes do with a unit's product.
#pragma once

#include "lookahead.h"
#include "vector.h"

namespace ra::cpu {

template <int kStride>
struct Transposed {
  const float* data;

  RA_INLINE float operator()(int row, int column) const { return data[int64_t(column) * kStride + row]; }
  RA_INLINE Transposed from(int row, int column) const { return {data + column * kStride + row}; }
};

// A row-major view. Vectors are aligned wherever the view's first column is a multiple of kLanes.
template <int kStride>
struct Matrix {
  float* data;

  RA_INLINE float* row(int index) const { return data + int64_t(index) * kStride; }
  RA_INLINE float operator()(int index, int column) const { return row(index)[column]; }
  RA_INLINE Floats& vector(int index, int part) const { return reinterpret_cast<Floats*>(row(index))[part]; }
  RA_INLINE Matrix from(int index, int column = 0) const { return {row(index) + column}; }
  RA_INLINE Transposed<kStride> transposed() const { return {data}; }
};

template <int kRows, int kStride>
struct Storage {
  alignas(kCacheLine) float data[kRows * kStride];

  RA_INLINE Matrix<kStride> view() { return {data}; }
};

using Rows = Matrix<kRowStride>;  // one token per row
using Panel = Matrix<kPanel>;     // one token per column

// Packed rows are filled up with zeros to whole panels.
RA_INLINE int padded(int head_dim) { return round_up(head_dim, kPanel); }

template <class Source, class Target>
RA_INLINE void transpose(Source source, Target target, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes)
    for (int column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      RA_UNROLL
      for (int line = 0; line < kLanes; ++line) square[line] = source.from(row, column).vector(line, 0);
      transpose(square);
      RA_UNROLL
      for (int line = 0; line < kLanes; ++line) target.from(column, row).vector(line, 0) = square[line];
    }
}

template <int kStride>
RA_INLINE void clear_panel(Matrix<kStride> panel, Range rows) {
  for (int row = rows.begin; row < rows.end; ++row) {
    RA_UNROLL
    for (int part = 0; part < kPanelVectors; ++part) panel.vector(row, part) = Floats{};
  }
}

// result = scale * left * right. Every pass takes its scores from here, so that the backward pass meets the very bits
// that went into lse: with large scores, another order of summation would give other weights.
template <class Unit, class Left, class Right, class Result>
RA_INLINE void multiply(Result result, Left left, Right right, int rows, int inner, float scale, Lookahead& ahead) {
  Unit::product(left, right, rows, inner, ahead,
                [=](int row, int part, Floats sum) RA_INLINE_LAMBDA { result.vector(row, part) = sum * scale; });
}

// result += left * right
template <class Unit, class Left, class Right, class Result>
RA_INLINE void multiply_add(Result result, Left left, Right right, int rows, int inner, Lookahead& ahead) {
  Unit::product(left, right, rows, inner, ahead,
                [=](int row, int part, Floats sum) RA_INLINE_LAMBDA { result.vector(row, part) += sum; });
}

}  // namespace ra::cpu
