// Arm NEON with the dot product extension: Apple silicon, Graviton 2 and later.
#if defined(__aarch64__)
#include <arm_neon.h>

constexpr int kBytes = 16;
#include "vectors.h"

namespace la_jax {
namespace {

constexpr int kTileOutputs = 3, kTileVectors = 3;  // 18 sums and 8 operands in 32 registers
constexpr int kFloatTileRows = 6, kFloatTileVectors = 4;

INLINE Shorts load_groups(const uint8_t* p, int) { return load<Shorts>(p); }
INLINE Ints widen_shorts(const void* p) { return (Ints)vmovl_u16(load<uint16x4_t>(p)); }
INLINE Floats widen_halves(const void* p) { return (Floats)vcvt_f32_f16(load<float16x4_t>(p)); }
INLINE Ints round_to_ints(Floats v) { return (Ints)vcvtnq_s32_f32((float32x4_t)v); }
INLINE Shorts narrow(Ints low, Ints high) {
  return (Shorts)vqmovn_high_s32(vqmovn_s32((int32x4_t)low), (int32x4_t)high);
}
INLINE Shorts fraction_of(Shorts v, Shorts q15) {
  return (Shorts)vqrdmulhq_s16((int16x8_t)v, (int16x8_t)q15);
}
INLINE Floats add_pairs(Floats a, Floats b) {
  return (Floats)vpaddq_f32((float32x4_t)a, (float32x4_t)b);
}
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
  int32x4_t low = vmlal_s16((int32x4_t)sum, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
  return (Ints)vmlal_high_s16(low, (int16x8_t)a, (int16x8_t)b);
}
INLINE Ints products(Shorts a, Shorts b) { return add_products(Ints{}, a, b); }

INLINE Floats8 repeat_half(const void* p) { return float(load<__fp16>(p)) - Floats8{}; }
template <int kStride> INLINE Floats8 read_halves(const uint8_t* p) {
  Floats8 values;
  UNROLL for (int block = 0; block < 8; block++) values[block] = load<__fp16>(p + block * kStride);
  return values;
}
INLINE Floats8 bytes_to_floats(uint64_t bytes) {
  typedef int8_t Bytes8 __attribute__((vector_size(8)));
  return __builtin_convertvector((Bytes8)bytes, Floats8);
}
INLINE Floats half_of(const Floats8& v, int half) {
  return load<Floats>((const float*)&v + 4 * half);
}
INLINE float largest_magnitude(Floats8 v) {
  return largest(max(magnitude(half_of(v, 0)), magnitude(half_of(v, 1))));
}

INLINE Floats8 paired_shorts(Floats8 v) {
  auto paired = [&](int half) {
    int16x8_t rounded = (int16x8_t)round_to_ints(half_of(v, half));
    return vtrn1q_s16(rounded, rounded);
  };
  const int16x8_t halves[] = {paired(0), paired(1)};
  return load<Floats8>(halves);
}

template <int kSpan> struct Spread {
  INLINE explicit Spread(Floats8 v) : halves{(Ints)half_of(v, 0), (Ints)half_of(v, 1)} {}
  INLINE Ints operator[](int at) const { return halves[at / kSpan / 4][at / kSpan % 4] + Ints{}; }
  Ints halves[2];
};

// The dot product multiplies bytes, so each int16 is split into a signed high and low byte.
// Weights use 13 bits and are moved up to 16 first; the product of the two low bytes is then
// below the rounding already made, and is left out.
constexpr int kLaneDepth = 16;
struct Operand { int8x16_t high, low; };
struct Sum { int32x4_t high, middle; };

template <bool kWeights> INLINE void split_bytes(int16_t* values, int count) {
  for (int at = 0; at < count; at += kLaneDepth) {
    int16x8_t a = vld1q_s16(values + at), b = vld1q_s16(values + at + 8);
    if (kWeights) a = vmulq_n_s16(a, 7), b = vmulq_n_s16(b, 7);  // 8 would overflow
    store(values + at, Operand{vrshrn_high_n_s16(vrshrn_n_s16(a, 8), b, 8),
                               vmovn_high_s16(vmovn_s16(a), b)});
  }
}
INLINE void encode_inputs(int16_t* values, int count) { split_bytes<false>(values, count); }
INLINE void encode_weights(int16_t* values, int count) { split_bytes<true>(values, count); }
INLINE Operand weight_operand(const int16_t* p) { return load<Operand>(p); }
INLINE Sum add_operands(Sum sum, Operand w, Operand x) {
  return {vdotq_s32(sum.high, w.high, x.high),
          vdotq_s32(vdotq_s32(sum.middle, w.high, x.low), w.low, x.high)};
}
INLINE Floats sum_to_floats(Sum sum) {
  return to_floats((Ints)sum.high) * (65536.0f / 7) + to_floats((Ints)sum.middle) * (256.0f / 7);
}

}  // namespace
}  // namespace la_jax

#include "attention.h"
#include "matmul.h"

const la_jax::Kernels la_jax::kNeon = {"neon", matmul, attention};
#endif
