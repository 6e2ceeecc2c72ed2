// The innermost product on AVX2: a strip of 16 weight rows times a few rounded input rows.
//
// A strip is one chunk deep, and is transposed so that each 32 bits of a register keep to one
// output. Inputs are broadcast, so any number of rows wastes nothing, and a scale serves eight
// whole sums. An arithmetic has a `Row` and a `Strip`, a function that fills each, and `multiply`.
#pragma once

#include <utility>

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
      transpose([&](int r) { return each[r].offsets; },
                [&](int i, Ints v) { offsets[first + i] = Format::kOffsets ? (Floats)v : Floats{}; });
    }
  }
  Floats units[kRuns], offsets[kRuns];
};

// The arithmetic of `tuned`, rounded as in short_tiles.h. It halves the multiplications by
// Winograd's identity, a x + b y = (a + y)(b + x) - a b - x y, which is exact in integers.
struct ShortStrips {
  static constexpr int kWords = kChunk / 2;
  static constexpr float kRange = kInputLength - kWeightRange;  // so that a + y fits an int16

  struct Row { int32_t words[kWords], start; float unit; };
  struct Strip { Wide<Ints> words[kWords], starts; Wide<Floats> units; };

  template <class Format> static void fill_row(const uint8_t* floats, Row& out) {
    alignas(64) int16_t values[kChunk];
    out.unit = round_inputs(floats, values, kRange);
    if constexpr (std::is_base_of_v<Quantized, Format>) {  // a word of codes gives two of weights
      for (int i = 0; i < kChunk; i += 4) std::swap(values[i + 1], values[i + 2]);
    }
    memcpy(out.words, values, sizeof values);
    int32_t sum = 0;
    for (int i = 0; i < kChunk; i += 4) sum += values[i] * values[i + 2] + values[i + 1] * values[i + 3];
    out.start = -sum;
  }

  template <class Format>
  static INLINE void fill_strip(const StripChunks& chunks, Lookahead& ahead, Strip& out) {
    ROLLED for (int v = 0; v < kWide; v++) {
      Ints sum = {};
      auto put = [&](int at, Shorts a, Shorts b) {
        out.words[at][v] = (Ints)a, out.words[at + 1][v] = (Ints)b, sum = add_products(sum, a, b);
      };
      if constexpr (std::is_base_of_v<Quantized, Format>) {
        out.units[v] = decode_codes<Format>(chunks + v * kFloats, ahead, put);
      } else {
        out.units[v] = decode_floats<Format>(chunks + v * kFloats, ahead, put);
      }
      out.starts[v] = -sum;
    }
  }

  // Each calls put(at, word, the next word) for eight outputs, and gives their units.
  template <class Format, class Put>
  static INLINE Floats decode_codes(const uint8_t* const* chunks, Lookahead& ahead, Put put) {
    constexpr bool kSigned = Format::kBits == 8;
    constexpr float kTop = kSigned ? 128 : 1 << Format::kBits;  // of a code, once it fills an int16
    constexpr float kPeak = kWeightRange - 2;  // two roundings must fit
    const StripScales<Format> by(chunks);
    Floats peak = {};
    UNROLL for (int run = 0; run < by.kRuns; run++) {
      const Floats top = by.units[run] * kTop, offset = by.offsets[run];
      peak = larger<Ints>(peak, kSigned ? magnitude(top) + magnitude(offset)
                                        : larger<Ints>(magnitude(offset), magnitude(top - offset)));
    }
    const Floats gain = kPeak / max(peak, splat(1e-30f));
    ROLLED for (int g = 0; g < kGroups; g++) {
      ahead.fetch(kDecodingFetches);
      Shorts steps[2], offsets[2];
      UNROLL for (int h = 0; h < 2; h++) {
        const int run = (g * kGroup + h * 16) / Format::kSpan;
        steps[h] = (Shorts)paired_shorts(by.units[run] * (kTop * gain));
        offsets[h] = Format::kOffsets ? (Shorts)paired_shorts(by.offsets[run] * gain) : Shorts{};
      }
      transpose([&](int r) { return Format::codes(chunks[r], g * kGroup); }, [&](int i, Ints word) {
        const Shorts codes = (Shorts)word << (kSigned ? 0 : 7 - Format::kBits);
        put(g * kGroup / 2 + 2 * i, fraction_of(Format::evens(codes), steps[i / 4]) - offsets[i / 4],
            fraction_of(Format::odds(codes), steps[i / 4]) - offsets[i / 4]);
      });
    }
    return peak * (1 / kPeak);
  }
  template <class Format, class Put>
  static INLINE Floats decode_floats(const uint8_t* const* chunks, Lookahead& ahead, Put put) {
    Shorts rows[kFloats][kChunk / kShorts];
    Floats units;
    ROLLED for (int r = 0; r < kFloats; r++) {
      ahead.fetch(kDecodingFetches);
      const auto by = Format::scaling(chunks[r]);
      Format::decode(chunks[r], by, [&](int at, Shorts w) { rows[r][at / kShorts] = w; });
      units[r] = by.unit;
    }
    ROLLED for (int at = 0; at < kWords; at += kFloats) {
      Shorts words[kFloats];
      transpose([&](int r) { return rows[r][at / kFloats]; },
                [&](int i, Ints word) { words[i] = (Shorts)word; });
      UNROLL for (int i = 0; i < kFloats; i += 2) put(at + i, words[i], words[i + 1]);
    }
    return units;
  }

  template <int kRows>
  static INLINE void multiply(const Strip& strip, const Row* x, int depth, Lookahead& ahead,
                              Wide<Floats>* results) {
    Wide<Ints> sums[kRows];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kWide; v++) {
        sums[r][v] = (Ints)((Unsigned)strip.starts[v] + x[r].start);
      }
    }
    int64_t at = 0;
    do {  // in whole groups, within which the order is the format's
      ahead.fetch();
      UNROLL for (int i = 0; i < 4; i++) prefetch<kFirstCache>(uintptr_t(x + kRows) + 16 * at + 64 * i);
      UNROLL for (int i = 0; i < kGroup / 4; i++, at += 2) {
        const Wide<Ints>&a = strip.words[at], &b = strip.words[at + 1];
        UNROLL for (int r = 0; r < kRows; r++) {
          const Ints first = x[r].words[at] + Ints{}, second = x[r].words[at + 1] + Ints{};
          UNROLL for (int v = 0; v < kWide; v++) {
            Shorts p, q;  // in one piece, or GCC hoists the products and spills the sums
            asm("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
                : "+x"(sums[r][v]), "=&x"(p), "=&x"(q)
                : "x"(a[v]), "x"(b[v]), "x"(first), "x"(second));
          }
        }
      }
    } while (2 * at < depth);
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kWide; v++) {
        results[r][v] += to_floats(sums[r][v]) * (strip.units[v] * x[r].unit);
      }
    }
  }
};

// The arithmetic of `int8`: the weights' codes, times inputs that are rounded as in quartets.h.
template <int kCodeBits> struct ByteStrips {
  using Run = ScaledRun<kCodeBits>;
  static constexpr int kRuns = kGroup / Run::kLength;  // in a group
  static constexpr float kLargestScale = 8190;  // keeps a group's sum within an int32

  struct Row {
    struct { Run runs[kRuns]; float sum; } groups[kGroups];
    float unit;
  };
  struct Strip {
    Wide<Ints> words[kGroups][kGroup / 4];
    Wide<Floats> units[kGroups], offsets[kGroups];
  };

  template <class Format> static void fill_row(const uint8_t* floats, Row& out) {
    auto round = [&](const auto& read) {
      const float unit = Run::least_unit(chunk_peak(read), kLargestScale), gain = gain_to(1, unit);
      Floats nan_if_any = {};
      for (int g = 0; g < kGroups; g++) {
        Floats x[kGroup / kFloats];
        UNROLL for (int i = 0; i < kGroup / kFloats; i++) {
          x[i] = read(g * kGroup + i * kFloats) * gain, nan_if_any += 0 * x[i];
        }
        out.groups[g].sum = round_runs(x, kRuns, out.groups[g].runs);
      }
      out.unit = unit + total(nan_if_any);
    };
    auto read = [floats](int at) { return load<Floats>(floats + 4 * at); };
    Format::kGrouped ? round(read) : round(SpreadChunk(read));
  }

  template <class Format>
  static INLINE void fill_strip(const StripChunks& chunks, Lookahead& ahead, Strip& out) {
    ROLLED for (int v = 0; v < kWide; v++) {
      const uint8_t* const* own = chunks + v * kFloats;
      if constexpr (Format::kGrouped) {
        const StripScales<Format> by(own);
        UNROLL for (int g = 0; g < kGroups; g++) {
          ahead.fetch(kDecodingFetches);
          put_scales(by.units[g], by.offsets[g], g, v, out);
          transpose([&](int r) { return Format::codes(own[r], g * kGroup); }, [&](int i, Ints word) {
            out.words[g][i][v] = kCodeBits < 8 ? word : (Ints)as_unsigned((Shorts)word);
          });
        }
      } else {
        Ints rows[kFloats][kGroups];
        Floats4 units[kFloats][2];
        ROLLED for (int r = 0; r < kFloats; r++) {
          ahead.fetch(kDecodingFetches);
          ByteChunk weights;
          weights.bytes = reinterpret_cast<uint8_t*>(rows[r]);
          Format::to_bytes(own[r], weights);
          memcpy(units[r], weights.units, sizeof units[r]);
        }
        // Out of the order of `in_halves`.
        transpose([&](int r) { return load<Ints>(units[r]); }, [&](int i, Ints unit) {
          put_scales((Floats)unit, Floats{}, i % 4 * 2 + i / 4, v, out);
        });
        ROLLED for (int at = 0; at < kGroups; at++) {
          transpose([&](int r) { return rows[r][at]; }, [&](int i, Ints word) {
            out.words[i % 4 * 2 + at / 4][at % 4 + i / 4 * 4][v] = word;
          });
        }
      }
    }
  }
  static INLINE void put_scales(Floats unit, Floats offset, int g, int v, Strip& out) {
    out.units[g][v] = unit, out.offsets[g][v] = kCodeBits < 8 ? offset : 128 * unit;
  }

  template <int kRows>
  static INLINE void multiply(const Strip& strip, const Row* x, int depth, Lookahead& ahead,
                              Wide<Floats>* results) {
    Wide<Floats> totals[kRows];
    Floats zero = {};
    asm("" : "+x"(zero));  // or GCC clears them with a slow `rep stos`
    UNROLL for (auto& row : totals) UNROLL for (Floats& total : row) total = zero;
    ROLLED for (int g = 0; g * kGroup < depth; g++) {
      asm volatile("" : "+m"(totals));  // which no register is left for
      ahead.fetch();
      UNROLL for (size_t at = 0; at < kRows * sizeof x->groups[0]; at += 64) {
        prefetch<kFirstCache>(uintptr_t(x + kRows) + g * kRows * sizeof x->groups[0] + at);
      }
      Wide<Ints> sums[kRows];
      UNROLL for (int run = 0; run < kRuns; run++) {
        add_run<kRows>(strip.words[g] + run * Run::kSteps,
                       [&](int r) { return &x[r].groups[g].runs[run]; }, run == 0, sums);
      }
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < kWide; v++) {
          const Floats less = totals[r][v] - strip.offsets[g][v] * x[r].groups[g].sum;
          totals[r][v] = fused(to_floats(sums[r][v]), strip.units[g][v], less);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kWide; v++) results[r][v] += totals[r][v] * x[r].unit;
    }
  }
};

}  // namespace
}  // namespace la_jax
