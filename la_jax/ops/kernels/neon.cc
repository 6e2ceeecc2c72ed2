// Arm NEON with the dot product extension: Apple silicon, Graviton 2 and later.
#if defined(__aarch64__)
#include <arm_neon.h>

constexpr int kBytes = 16;
#include "vectors.h"

namespace la_jax {
namespace {

constexpr int kTileOutputs = 3, kTileVectors = 3;  // 18 sums and 8 operands in 32 registers
constexpr int kSlabChunks = 8;
constexpr int kFloatTileRows = 6, kFloatTileVectors = 4;

INLINE Shorts load_groups(const uint8_t* p, int) { return load<Shorts>(p); }
template <class At> INLINE Shorts load_lanes(At at) { return load<Shorts>(at(0)); }
INLINE Shorts bytes_to_shorts(const void* p) { return (Shorts)vmovl_u8(load<uint8x8_t>(p)); }
INLINE Shorts interleave(Shorts a, Shorts b, int second) {
  return (Shorts)(second ? vtrn2q_u64((uint64x2_t)a, (uint64x2_t)b)
                         : vtrn1q_u64((uint64x2_t)a, (uint64x2_t)b));
}
INLINE Shorts repeat_piece(const void* p) { return (Shorts)(load<int32_t>(p) + Ints{}); }
INLINE Shorts pick_bytes(const void* sixteen, Ints picks) {
  return (Shorts)vqtbl1q_u8(load<uint8x16_t>(sixteen), (uint8x16_t)picks);
}
typedef int8_t Bytes4 __attribute__((vector_size(4)));
INLINE Ints load_bytes(const void* p) { return __builtin_convertvector(load<Bytes4>(p), Ints); }
INLINE void store_bytes(void* to, Ints v) { store(to, __builtin_convertvector(v, Bytes4)); }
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
INLINE Ints sum_of_products(Shorts a, Shorts b, Shorts c, Shorts d) {
  auto low = [](Shorts v) { return vget_low_s16((int16x8_t)v); };
  const int32x4_t first = vmull_s16(low(a), low(b));
  const int32x4_t second = vmull_high_s16((int16x8_t)a, (int16x8_t)b);
  return (Ints)vpaddq_s32(vmlal_s16(first, low(c), low(d)),
                          vmlal_high_s16(second, (int16x8_t)c, (int16x8_t)d));
}

typedef Ints ByteSum;
INLINE ByteSum add_byte_products(ByteSum sum, Shorts codes, Shorts bytes) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)bytes);
}
INLINE Ints scale_byte_sum(ByteSum sum, Ints paired) { return sum * (paired >> 16); }

constexpr int kByteShift = 128;
constexpr bool kShortsBeatFloats = false;
INLINE Ints add_quads(Ints sum, Shorts codes, Shorts bytes) {
  return add_byte_products(sum, codes, bytes);
}
INLINE Shorts gather_quads(const uint8_t* p, int stride, int part) {
  auto of = [=](int run) { return load<uint32x4_t>(p + part / 4 * 16 + run * stride); };
  auto two = [&](int run) {
    return (Shorts)(part % 2 ? vtrn2q_u32(of(run), of(run + 1)) : vtrn1q_u32(of(run), of(run + 1)));
  };
  return interleave(two(0), two(2), part / 2 % 2);
}
INLINE Shorts gather_pieces(const uint8_t* p, int piece) { return gather_quads(p, 32, piece); }
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
  return sum + sum_of_products(a, b, Shorts{}, Shorts{});
}
INLINE Shorts repeat_lane(const void* p) { return load<Shorts>(p); }
template <int kStep> INLINE Floats swap_lanes(Floats v) {
  return Floats{v[kStep], v[1 ^ kStep], v[2 ^ kStep], v[3 ^ kStep]};
}
INLINE Floats fused(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats fraction(Floats x) { return x - (Floats)vrndmq_f32((float32x4_t)x); }
INLINE Floats times_whole_power(Floats v, Floats x) {
  const Ints whole = (Ints)vcvtmq_s32_f32((float32x4_t)max(x, splat(-100)));
  return (Floats)((Unsigned)v + ((Unsigned)whole << 23));
}

// A value for each group of a chunk. GCC would keep a vector of eight in memory.
template <class Vector> struct Eight {
  INLINE auto operator[](int i) const { return (i < 4 ? low : high)[i % 4]; }
  Vector low, high;
};
typedef Eight<Floats> Floats8;
typedef Eight<Ints> Ints8;
#define BY_HALVES(op)                                                            \
  template <class V> INLINE Eight<V> operator op(Eight<V> a, Eight<V> b) {       \
    return {a.low op b.low, a.high op b.high};                                   \
  }                                                                              \
  template <class V> INLINE Eight<V> operator op(Eight<V> a, decltype(a[0]) b) { \
    return {a.low op b, a.high op b};                                            \
  }
BY_HALVES(+) BY_HALVES(-) BY_HALVES(*) BY_HALVES(&) BY_HALVES(|) BY_HALVES(>>)

INLINE void by_halves(Floats8 v, Floats4 (&out)[2]) {
  out[0] = (Floats4)vuzp1q_f32((float32x4_t)v.low, (float32x4_t)v.high);
  out[1] = (Floats4)vuzp2q_f32((float32x4_t)v.low, (float32x4_t)v.high);
}
INLINE Floats8 to_floats8(Ints8 v) { return {to_floats(v.low), to_floats(v.high)}; }
INLINE Ints8 round_to_ints8(Floats8 v) { return {round_to_ints(v.low), round_to_ints(v.high)}; }
INLINE Floats repeated(Floats8 all_alike) { return all_alike.low; }
INLINE Floats8 repeat_half(const void* p) {
  const Floats four = splat(load<__fp16>(p));
  return {four, four};
}
template <int kStride> INLINE Floats8 read_halves(const uint8_t* p) {
  auto at = [p](int block) { return load<uint16_t>(p + block * kStride); };
  const uint16x4_t low = {at(0), at(1), at(2), at(3)}, high = {at(4), at(5), at(6), at(7)};
  return {widen_halves(&low), widen_halves(&high)};
}
INLINE Ints8 widen_bytes(const void* p) {
  const int16x8_t shorts = vmovl_s8(load<int8x8_t>(p));
  return {(Ints)vmovl_s16(vget_low_s16(shorts)), (Ints)vmovl_high_s16(shorts)};
}
INLINE Ints8 weigh_bytes(const void* sixteen, Ints8 picks, Ints8 masks, Ints8 weights) {
  auto four = [sixteen](Ints pick, Ints mask, Ints weight) {
    const uint8x16_t a = (uint8x16_t)((Ints)pick_bytes(sixteen, pick) & mask);
    const uint8x16_t b = (uint8x16_t)weight;
    return (Ints)vpaddq_u16(vmull_u8(vget_low_u8(a), vget_low_u8(b)), vmull_high_u8(a, b));
  };
  return {four(picks.low, masks.low, weights.low), four(picks.high, masks.high, weights.high)};
}
INLINE float largest_magnitude(Floats8 v) {
  return largest(max(magnitude(v.low), magnitude(v.high)));
}
INLINE Ints every_other(Ints8 v, int first) {
  const int32x4_t low = (int32x4_t)v.low, high = (int32x4_t)v.high;
  const int16x8_t four = (int16x8_t)(first ? vuzp2q_s32(low, high) : vuzp1q_s32(low, high));
  return (Ints)vtrn1q_s16(four, four);
}
INLINE Floats8 paired_shorts(Floats8 v) {
  const int16x8_t low = (int16x8_t)round_to_ints(v.low), high = (int16x8_t)round_to_ints(v.high);
  return {(Floats)vtrn1q_s16(low, low), (Floats)vtrn1q_s16(high, high)};
}

template <int kSpan> struct Spread {
  INLINE explicit Spread(Floats8 v) : values{(Ints)v.low, (Ints)v.high} {}
  INLINE Ints operator[](int at) const { return values[at / kSpan] + Ints{}; }
  Ints8 values;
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

#include "attention_gradients.h"
#include "integer_attention.h"
#include "tile_matmul.h"
#include "transposed_matmul.h"

const la_jax::Kernels la_jax::kNeon = {
    "neon", matmul<InTiles>, attention<InBytes>, matmul_transposed, attention_gradients};
#endif
