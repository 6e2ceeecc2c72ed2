// Strips in 16-bit integers: the arithmetic of `tuned`, rounded as in short_tiles.h.
//
// Winograd's identity, a x + b y = (a + y)(b + x) - a b - x y, is exact in integers. It trades half
// of the multiplications for additions, which more of a core's ports can do.
#pragma once

#include "strips.h"

namespace la_jax {
namespace {

struct ShortStrips {
  static constexpr int kWords = kChunk / 2;
  static constexpr float kRange = kInputLength - kWeightRange;  // so that a + y fits an int16

  struct Row { int32_t words[kWords], start; float unit; };
  struct Strip { Wide<Ints> words[kWords], starts; Wide<Floats> units; };

  template <class Format> static void fill_row(const uint8_t* floats, Row& out) {
    alignas(64) int16_t values[kChunk];
    out.unit = round_inputs(floats, values, kRange);
    if constexpr (std::is_base_of_v<Quantized, Format>) {  // the even codes of each four come first
      for (int i = 0; i < kChunk; i += 4) {
        const int16_t second = values[i + 1];
        values[i + 1] = values[i + 2], values[i + 2] = second;
      }
    }
    memcpy(out.words, values, sizeof values);
    int32_t sum = 0;
    for (int i = 0; i < kChunk; i += 4) {
      sum += values[i] * values[i + 2] + values[i + 1] * values[i + 3];
    }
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
        auto scaled = [&](Shorts top) { return fraction_of(top, steps[i / 4]) - offsets[i / 4]; };
        put(g * kGroup / 2 + 2 * i, scaled(Format::evens(codes)), scaled(Format::odds(codes)));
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
    do {  // a group at a time
      ahead.fetch();
      UNROLL for (int i = 0; i < 4; i++) {
        prefetch<kFirstCache>(uintptr_t(x + kRows) + 16 * at + 64 * i);
      }
      UNROLL for (int i = 0; i < kGroup / 4; i++, at += 2) {
        const Ints *a = strip.words[at], *b = strip.words[at + 1];
        UNROLL for (int r = 0; r < kRows; r++) {
          const Ints first = x[r].words[at] + Ints{}, second = x[r].words[at + 1] + Ints{};
          UNROLL for (int v = 0; v < kWide; v++) {
            Shorts p, q;  // in one piece, or GCC hoists the products and spills the sums
            asm("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\t"
                "vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0"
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

}  // namespace
}  // namespace la_jax
