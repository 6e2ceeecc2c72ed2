// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#if defined(__x86_64__)
#include <immintrin.h>

constexpr int kBytes = 64;
#include "vectors.h"

namespace la_jax {
namespace {

constexpr int kTileOutputs = 6, kTileVectors = 4;  // 24 sums in 32 registers
constexpr int kSlabChunks = 8;
constexpr int kFloatTileRows = 6, kFloatTileVectors = 4;

INLINE __m256i half_register(const void* from) { return load<__m256i>(from); }
INLINE Shorts load_groups(const uint8_t* p, int stride) {
  if (stride == 32) return load<Shorts>(p);
  __m512i twice = _mm512_broadcast_i64x4(half_register(p));
  return (Shorts)(stride ? _mm512_inserti64x4(twice, half_register(p + stride), 1) : twice);
}
template <class At> INLINE Shorts load_lanes(At at) {
  if (at(1) == at(0) + 16 && at(3) == at(2) + 16) return load_groups(at(0), at(2) - at(0));
  auto of = [at](int lane) { return load<__m128i>(at(lane)); };
  __m512i all = _mm512_broadcast_i32x4(of(0));
  UNROLL for (int lane = 1; lane < 4; lane++) {
    if (at(lane) == at(lane - 1)) continue;
    all = _mm512_mask_broadcast_i32x4(all, __mmask16(0xffff << 4 * lane), of(lane));
  }
  return (Shorts)all;
}
INLINE Shorts bytes_to_shorts(const void* p) {
  return (Shorts)_mm512_cvtepu8_epi16(half_register(p));
}
INLINE Shorts interleave(Shorts a, Shorts b, int second) {
  return (Shorts)(second ? _mm512_unpackhi_epi64((__m512i)a, (__m512i)b)
                         : _mm512_unpacklo_epi64((__m512i)a, (__m512i)b));
}
INLINE Shorts gather_pieces(const uint8_t* p, int piece) {
  const __m512i a = load<__m512i>(p), b = load<__m512i>(p + 64);
  return (Shorts)(piece ? _mm512_shuffle_i32x4(a, b, 0xdd) : _mm512_shuffle_i32x4(a, b, 0x88));
}
INLINE Ints every_other(__v8si v, int first) {
  const Ints picks = (Ints{0, 0, 0, 0, 2, 2, 2, 2, 4, 4, 4, 4, 6, 6, 6, 6} + first) * 0x00020002;
  return (Ints)_mm512_permutexvar_epi16((__m512i)picks, _mm512_castsi256_si512((__m256i)v));
}
INLINE Floats repeated(__m256 all_alike) { return splat(all_alike[0]); }
INLINE Ints load_bytes(const void* p) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(p)); }
INLINE void store_bytes(void* to, Ints v) { store(to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE Ints widen_shorts(const void* p) { return (Ints)_mm512_cvtepu16_epi32(half_register(p)); }
INLINE Floats widen_halves(const void* p) { return _mm512_cvtph_ps(half_register(p)); }
INLINE Ints round_to_ints(Floats v) { return (Ints)_mm512_cvtps_epi32(v); }
INLINE Shorts narrow(Ints low, Ints high) {
  __m512i lanes = _mm512_packs_epi32((__m512i)low, (__m512i)high);
  return (Shorts)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), lanes);
}
INLINE Shorts fraction_of(Shorts v, Shorts q15) {
  return (Shorts)_mm512_mulhrs_epi16((__m512i)v, (__m512i)q15);
}
INLINE Floats add_pairs(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}
INLINE Shorts repeat_lane(const void* p) {
  return (Shorts)_mm512_broadcast_i32x4(load<__m128i>(p));
}
INLINE Shorts repeat_piece(const void* p) { return repeat_lane(p); }
INLINE Shorts pick_bytes(const void* sixteen, Ints picks) {
  return (Shorts)_mm512_shuffle_epi8((__m512i)repeat_lane(sixteen), (__m512i)picks);
}
INLINE Shorts byte_products(Shorts a, Shorts b) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
INLINE Ints products(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // GCC copies the intrinsic's sums
  return sum;
}

// Adds products of bytes, four to each 32 bits.
INLINE Ints add_quads(Ints sum, Shorts codes, Shorts bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(bytes));
  return sum;
}
INLINE Shorts gather_quads(const uint8_t* p, int stride, int part) {
  const Ints picks = Ints{0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27} + 4 * part;
  return (Shorts)_mm512_permutex2var_epi32((__m512i)load_groups(p, stride), (__m512i)picks,
                                           (__m512i)load_groups(p + 2 * stride, stride));
}
template <int kStep> INLINE Floats swap_lanes(Floats v) {
  if (kStep > 2) return _mm512_shuffle_f32x4(v, v, kStep == 8 ? 0x4e : 0xb1);
  return _mm512_permute_ps(v, kStep == 2 ? 0x4e : 0xb1);
}
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats fraction(Floats x) {
  return _mm512_reduce_ps(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC);
}
INLINE Floats times_whole_power(Floats v, Floats x) { return _mm512_scalef_ps(v, x); }

template <int kSpan> struct Spread {
  INLINE explicit Spread(__m256 eight) : values(_mm512_castsi256_si512((__m256i)eight)) {}
  INLINE Ints operator[](int at) const {
    const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)_mm512_permutexvar_epi32((__m512i)((at + 4 * lanes) / kSpan), values);
  }
  __m512i values;
};

}  // namespace
}  // namespace la_jax

#include "x86.h"
//
#include "attention_gradients.h"
#include "integer_attention.h"
#include "tile_matmul.h"
#include "transposed_matmul.h"

const la_jax::Kernels la_jax::kAvx512 = {
    "avx512", matmul<InTiles>, attention<InBytes>, matmul_transposed, attention_gradients};
#endif
