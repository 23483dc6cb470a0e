// Moving tokens between the caller's tensors, of any dtype and strides, and packed fp32 rows.
#pragma once

#include "matrix.h"

namespace ra::cpu {

namespace bfloat16 {

constexpr uint32_t kShift = 16, kQuietNan = 0x7fc0;

RA_INLINE Floats widen(Words bits) { return Floats(bits << kShift); }

// To nearest, ties to even.
RA_INLINE Words narrow(Floats values) {
  const Words bits = Words(values);
  const Words rounded = (bits + ((1u << (kShift - 1)) - 1) + ((bits >> kShift) & 1u)) >> kShift;
  return values == values ? rounded : splat(kQuietNan);
}

}  // namespace bfloat16

// Integer arithmetic, since neither SPIR-V nor the portable build can name the conversion instructions.
namespace float16 {

constexpr uint32_t kShift = 13, kSign = 0x8000, kSignShift = 16;
constexpr uint32_t kInfinityBits = 0x7c00, kQuietNan = 0x7e00, kSmallestNormalBits = 0x400;
constexpr int kHalfExponentBias = 15;
constexpr uint32_t kRebias = (kExponentBias - kHalfExponentBias) << kMantissaBits;
constexpr float kSmallestNormal = 0x1p-14f, kSubnormalStep = 0x1p-24f, kOverflow = 65536;

RA_INLINE Floats widen(Words bits) {
  const Ints size = Ints(bits & (kSign - 1));
  const Words normal = (Words(size) << kShift) + kRebias;
  const Words subnormal = Words(__builtin_convertvector(size, Floats) * kSubnormalStep);
  const Words finite = size < int(kSmallestNormalBits) ? subnormal : normal;
  return Floats((size < int(kInfinityBits) ? finite : normal + kRebias) | ((bits & kSign) << kSignShift));
}

RA_INLINE Words narrow(Floats values) {
  constexpr float kAligner = 0.5f;  // its last place is kSubnormalStep, so adding it rounds
  const Floats size = magnitude(values);
  const Words bits = Words(size);
  const Words normal = (bits - kRebias + ((1u << (kShift - 1)) - 1) + ((bits >> kShift) & 1u)) >> kShift;
  const Words subnormal = Words(size + kAligner) - Words(splat(kAligner));
  const Words finite = size < kSmallestNormal ? subnormal : normal;
  const Words special = size == size ? splat(kInfinityBits) : splat(kQuietNan);
  return (size < kOverflow ? finite : special) | ((Words(values) >> kSignShift) & kSign);
}

}  // namespace float16

struct Token {
  int batch, index, head;
};

class Tensor {
 public:
  Tensor(const ra_tensor& source, int64_t head_dim) : source_(source), head_dim_(int(head_dim)) {}

  RA_INLINE bool present() const { return source_.data; }
  RA_INLINE int head_dim() const { return head_dim_; }

  // Fills padded(head_dim) floats.
  RA_INLINE void read(Token token, float* row) const {
    Floats* packed = reinterpret_cast<Floats*>(row);
    const int whole = head_dim_ / kLanes, rest = head_dim_ % kLanes;
    for (int part = whole; part < padded(head_dim_) / kLanes; ++part) packed[part] = Floats{};
    if (source_.dtype == RA_FLOAT32) {
      const float* given = address<float>(token);
      for (int part = 0; part < whole; ++part) packed[part] = reinterpret_cast<const LooseFloats*>(given)[part];
      for (int column = head_dim_ - rest; column < head_dim_; ++column) row[column] = given[column];
      return;
    }
    const uint16_t* given = address<uint16_t>(token);
    for (int part = 0; part < whole; ++part) packed[part] = widen(reinterpret_cast<const LooseHalves*>(given)[part]);
    if (rest) {
      HalfWords last{};
      for (int lane = 0; lane < rest; ++lane) last[lane] = given[whole * kLanes + lane];
      packed[whole] = widen(last);
    }
  }

  RA_INLINE void read(Token first, int count, Rows rows) const {
    for (int row = 0; row < count; ++row) read({first.batch, first.index + row, first.head}, rows.row(row));
  }

  // From a tensor of 16 bits: fills padded(head_dim) elements, as they are.
  RA_INLINE void copy_halves(Token token, float* row) const {
    typedef Floats LoosePairs __attribute__((aligned(sizeof(uint16_t)), may_alias));
    typedef uint16_t AnyHalf __attribute__((may_alias));
    const uint16_t* given = address<uint16_t>(token);
    const int whole = head_dim_ / (2 * kLanes);
    for (int part = 0; part < whole; ++part)
      reinterpret_cast<Floats*>(row)[part] = reinterpret_cast<const LoosePairs*>(given)[part];
    for (int column = whole * 2 * kLanes; column < padded(head_dim_); ++column)
      reinterpret_cast<AnyHalf*>(row)[column] = column < head_dim_ ? given[column] : 0;
  }

  RA_INLINE MemoryRows memory(Token first, int count) const {
    const int size = source_.dtype == RA_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
    return {reinterpret_cast<uint64_t>(source_.data) + offset(first) * size, source_.token_stride * size,
            head_dim_ * size, count};
  }

  RA_INLINE void write(Token token, const float* row, float factor) const {
    const Floats* packed = reinterpret_cast<const Floats*>(row);
    const int whole = head_dim_ / kLanes, rest = head_dim_ % kLanes;
    if (source_.dtype == RA_FLOAT32) {
      float* wanted = address<float>(token);
      for (int part = 0; part < whole; ++part) reinterpret_cast<LooseFloats*>(wanted)[part] = packed[part] * factor;
      for (int column = head_dim_ - rest; column < head_dim_; ++column) wanted[column] = row[column] * factor;
      return;
    }
    uint16_t* wanted = address<uint16_t>(token);
    for (int part = 0; part < whole; ++part)
      reinterpret_cast<LooseHalves*>(wanted)[part] = narrow(packed[part] * factor);
    if (rest) {
      const HalfWords last = narrow(packed[whole] * factor);
      for (int lane = 0; lane < rest; ++lane) wanted[whole * kLanes + lane] = last[lane];
    }
  }

  // To a tensor in fp32.
  RA_INLINE void add(Token token, const float* row, float factor) const {
    const Floats* packed = reinterpret_cast<const Floats*>(row);
    const int whole = head_dim_ / kLanes;
    float* sums = address<float>(token);
    for (int part = 0; part < whole; ++part) reinterpret_cast<LooseFloats*>(sums)[part] += packed[part] * factor;
    for (int column = whole * kLanes; column < head_dim_; ++column) sums[column] += row[column] * factor;
  }

 private:
  // The caller's rows are aligned to their elements only.
  typedef Floats LooseFloats __attribute__((aligned(sizeof(float))));
  typedef HalfWords LooseHalves __attribute__((aligned(sizeof(uint16_t))));

  RA_INLINE int64_t offset(Token token) const {
    return token.batch * source_.batch_stride + token.index * source_.token_stride + token.head * source_.head_stride;
  }

  template <class Element>
  RA_INLINE Element* address(Token token) const {
    return static_cast<Element*>(source_.data) + offset(token);
  }

  RA_INLINE Floats widen(HalfWords halves) const {
    const Words bits = __builtin_convertvector(halves, Words);
    return source_.dtype == RA_BFLOAT16 ? bfloat16::widen(bits) : float16::widen(bits);
  }

  RA_INLINE HalfWords narrow(Floats values) const {
    const Words bits = source_.dtype == RA_BFLOAT16 ? bfloat16::narrow(values) : float16::narrow(values);
    return __builtin_convertvector(bits, HalfWords);
  }

  ra_tensor source_;
  int head_dim_;
};

RA_INLINE void clear_rows(Rows rows, Range range, int head_dim) {
  for (int row = range.begin; row < range.end; ++row)
    for (int part = 0; part < padded(head_dim) / kLanes; ++part) rows.vector(row, part) = Floats{};
}

}  // namespace ra::cpu
