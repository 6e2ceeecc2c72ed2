// What AVX2 and AVX-VNNI share: all but their sums of products.
#pragma once

#include <immintrin.h>

constexpr int kBytes = 32;
#include "vectors.h"

namespace la_jax {
namespace {

constexpr int kTileOutputs = 4, kTileVectors = 3;  // 12 sums in 16 registers
constexpr int kSlabChunks = 16;
constexpr int kFloatTileRows = 6, kFloatTileVectors = 2;

INLINE __m128i half_register(const void* from) { return load<__m128i>(from); }

// A register of bytes whose second 32, where it has room for them, lie a stride on.
INLINE Shorts load_groups(const uint8_t* p, int) { return load<Shorts>(p); }
// Each 128 bits from at(which).
template <class At> INLINE Shorts load_lanes(At at) {
  if (at(1) == at(0)) return (Shorts)_mm256_broadcastsi128_si256(half_register(at(0)));
  if (at(1) == at(0) + 16) return load<Shorts>(at(0));
  return (Shorts)_mm256_set_m128i(half_register(at(1)), half_register(at(0)));
}
INLINE Shorts bytes_to_shorts(const void* p) {
  return (Shorts)_mm256_cvtepu8_epi16(half_register(p));
}
// In each 128 bits, the first or the second half of a's and then of b's.
INLINE Shorts interleave(Shorts a, Shorts b, int second) {
  return (Shorts)(second ? _mm256_unpackhi_epi64((__m256i)a, (__m256i)b)
                         : _mm256_unpacklo_epi64((__m256i)a, (__m256i)b));
}
// A piece, which is a quarter of a register, from each of four runs of 32 bytes.
INLINE Shorts gather_pieces(const uint8_t* p, int piece) {
  auto two = [at = p + piece / 2 * 16](int first) {
    return (Shorts)_mm256_set_m128i(half_register(at + first + 64), half_register(at + first));
  };
  return interleave(two(0), two(32), piece % 2);
}
INLINE Shorts repeat_piece(const void* p) { return (Shorts)_mm256_set1_epi64x(load<int64_t>(p)); }
// Fills each quarter with the low int16 of every other value.
INLINE Ints every_other(Ints v, int first) {
  const Ints picks = Ints{0, 0, 8, 8, 0, 0, 8, 8} * 0x01010101 + (first ? 0x05040504 : 0x01000100);
  return (Ints)_mm256_shuffle_epi8((__m256i)v, (__m256i)picks);
}
INLINE Floats repeated(Floats all_alike) { return all_alike; }

// A signed byte for each 32 bits.
INLINE Ints load_bytes(const void* p) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)));
}
INLINE void store_bytes(void* to, Ints v) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  store<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
INLINE Ints widen_shorts(const void* p) { return (Ints)_mm256_cvtepu16_epi32(half_register(p)); }
INLINE Floats widen_halves(const void* p) { return _mm256_cvtph_ps(half_register(p)); }
INLINE Ints round_to_ints(Floats v) { return (Ints)_mm256_cvtps_epi32(v); }
INLINE Shorts narrow(Ints low, Ints high) {
  return (Shorts)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)low, (__m256i)high), 0xd8);
}
INLINE Shorts fraction_of(Shorts v, Shorts q15) {
  return (Shorts)_mm256_mulhrs_epi16((__m256i)v, (__m256i)q15);
}
INLINE Floats add_pairs(Floats a, Floats b) { return _mm256_hadd_ps(a, b); }
INLINE Shorts repeat_lane(const void* p) {
  return (Shorts)_mm256_broadcastsi128_si256(half_register(p));
}
INLINE Shorts pick_bytes(const void* sixteen, Ints picks) {
  return (Shorts)_mm256_shuffle_epi8((__m256i)repeat_lane(sixteen), (__m256i)picks);
}
INLINE Shorts byte_products(Shorts a, Shorts b) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
INLINE Ints products(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
// A register's worth of four runs of 32 bytes, taking four bytes from each in turn.
INLINE Shorts gather_quads(const uint8_t* p, int stride, int part) {
  auto two = [=](int run) {
    const __m256i a = load<__m256i>(p + run * stride), b = load<__m256i>(p + (run + 1) * stride);
    return (Shorts)(part / 2 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b));
  };
  return interleave(two(0), two(2), part % 2);
}
// Each lane with the one kStep away.
template <int kStep> INLINE Floats swap_lanes(Floats v) {
  if (kStep > 2) return _mm256_permute2f128_ps(v, v, 1);
  return _mm256_permute_ps(v, kStep == 2 ? 0x4e : 0xb1);
}
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats fraction(Floats x) { return x - _mm256_floor_ps(x); }
// v * 2^floor(x), or next to nothing for a very negative x.
INLINE Floats times_whole_power(Floats v, Floats x) {
  const Ints whole = round_to_ints(_mm256_max_ps(_mm256_floor_ps(x), splat(-100)));
  return (Floats)((Unsigned)v + ((Unsigned)whole << 23));
}

// Eight values, each for kSpan weights. [at] gives them to the lanes of the codes from `at` on.
// They are kept in memory, from where a broadcast costs no shuffle.
template <int kSpan> struct Spread {
  INLINE explicit Spread(__m256 eight) {
    store(values, eight);
    asm("" : "+m"(values));
  }
  INLINE Ints operator[](int at) const {
    __m256i low = _mm256_set1_epi32(values[at / kSpan]);
    if (kSpan == 32) return (Ints)low;
    return (Ints)_mm256_blend_epi32(low, _mm256_set1_epi32(values[(at + 16) / kSpan]), 0xf0);
  }
  alignas(32) int32_t values[8];
};

}  // namespace
}  // namespace la_jax
