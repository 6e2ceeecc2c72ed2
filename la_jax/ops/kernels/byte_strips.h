// Strips in 8-bit integers: the arithmetic of `int8`. The weights' codes meet inputs that are
// rounded as in quartets.h.
#pragma once

#include "strips.h"

namespace la_jax {
namespace {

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
          auto codes = [&](int r) { return Format::codes(own[r], g * kGroup); };
          transpose(codes, [&](int i, Ints word) {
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
