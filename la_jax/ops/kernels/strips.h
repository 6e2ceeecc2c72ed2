// The innermost product on AVX2: a strip of 16 weight rows times a few rounded input rows.
//
// A strip is one chunk deep, and is transposed so that each 32 bits of a register keep to one
// output. Inputs are broadcast, so any number of rows wastes nothing, and a scale serves eight
// whole sums. An arithmetic, from a file that ends in _strips.h, has a `Row` and a `Strip`, a
// function that fills each, and `multiply`, which fetches ahead once for each group.
#pragma once

#include "operands.h"
#include "quartets.h"

namespace la_jax {
namespace {

constexpr int kStripOutputs = kWide * kFloats;

typedef const uint8_t* StripChunks[kStripOutputs];

// Reads a register for each of eight outputs, and calls use(i, the 32 bits at i of each).
template <class Read, class Use> INLINE void transpose(Read read, Use use) {
  __m256i fours[2][4];
  UNROLL for (int h = 0; h < 2; h++) {
    auto of = [&](int r) { return (__m256i)read(4 * h + r); };
    const __m256i a = of(0), b = of(1), c = of(2), d = of(3);
    const __m256i ab[] = {_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)};
    const __m256i cd[] = {_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d)};
    UNROLL for (int i = 0; i < 4; i++) {
      fours[h][i] = (__m256i)interleave((Shorts)ab[i / 2], (Shorts)cd[i / 2], i % 2);
    }
  }
  UNROLL for (int i = 0; i < 4; i++) {
    use(i, (Ints)_mm256_inserti128_si256(fours[0][i], _mm256_castsi256_si128(fours[1][i]), 1));
    use(i + 4, (Ints)_mm256_permute2x128_si256(fours[0][i], fours[1][i], 0x31));
  }
}

// The scales of eight outputs' chunks, by run of weights.
template <class Format> struct StripScales {
  static constexpr int kRuns = kChunk / Format::kSpan;
  INLINE explicit StripScales(const uint8_t* const* chunks) {
    UNROLL for (int first = 0; first < kRuns; first += 8) {
      Scales each[kFloats];
      UNROLL for (int r = 0; r < kFloats; r++) each[r] = Format::scales(chunks[r], first / 8);
      transpose([&](int r) { return each[r].units; },
                [&](int i, Ints v) { units[first + i] = (Floats)v; });
      transpose([&](int r) { return Format::kOffsets ? each[r].offsets : Floats{}; },
                [&](int i, Ints v) { offsets[first + i] = (Floats)v; });
    }
  }
  Floats units[kRuns], offsets[kRuns];
};

}  // namespace
}  // namespace la_jax
