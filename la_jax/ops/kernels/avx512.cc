// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#if defined(__x86_64__)
#include <immintrin.h>

constexpr int kBytes = 64;
#include "vectors.h"

namespace la_jax {
namespace {

constexpr int kTileOutputs = 6, kTileVectors = 4;  // 24 sums in 32 registers
constexpr int kFloatTileRows = 6, kFloatTileVectors = 4;

INLINE __m256i half_register(const void* from) { return load<__m256i>(from); }
INLINE Shorts widen_unsigned(const void* p) {
  return (Shorts)_mm512_cvtepu8_epi16(half_register(p));
}
INLINE Shorts widen_signed(const void* p) { return (Shorts)_mm512_cvtepi8_epi16(half_register(p)); }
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
INLINE Shorts repeat_byte(uint64_t bytes, int index) {
  return (Shorts)_mm512_shuffle_epi8(_mm512_set1_epi64(bytes), _mm512_set1_epi16(index - 0x8000));
}
INLINE Floats add_pairs(Floats a, Floats b) {
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}
INLINE Shorts repeat_lane(const void* p) {
  return (Shorts)_mm512_broadcast_i32x4(load<__m128i>(p));
}
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // GCC copies the intrinsic's sums
  return sum;
}

}  // namespace
}  // namespace la_jax

#include "x86.h"
//
#include "attention.h"
#include "matmul.h"

const la_jax::Kernels la_jax::kAvx512 = {"avx512", matmul, attention};
#endif
