// Products of bytes on AVX2, which has no dot product of them.
//
// Its products of codes and signed bytes add up in an int16. For codes of 8 bits that holds two
// steps: a quartet of bytes. So each quartet is rounded by a scale of its own, until its positive
// bytes add up to 128 at most, and likewise the negative ones. The step from int16 to int32
// multiplies by that scale for free. On evenly spread numbers this rounds about as finely as groups
// of 32 do, and near outliers finer. With codes of 5 or 4 bits an int16 holds any 8 or 16 bytes.
#pragma once

#include "groups.h"

namespace la_jax {
namespace {

constexpr int kWide = 2, kRunRows = 4;  // a tile of registers: with its operands, all 16
template <class Vector> using Wide = Vector[kWide];

// Bytes for as many steps as an int16 holds. Each half of a step has its own scale.
template <int kCodeBits> struct ScaledRun {
  static constexpr int kSteps = kCodeBits <= 4 ? 8 : kCodeBits == 5 ? 4 : 2, kLength = 4 * kSteps;
  static constexpr float kReach = 126.4f;  // leaves room for rounding

  // That of numbers up to `peak` which keeps each scale within `largest`.
  static INLINE float least_unit(float peak, float largest) {
    return peak * ((kSteps == 2 ? 4 : 1) / kReach / largest);
  }
  int32_t words[kSteps], scales;
};

// Rounds numbers that have been divided by their unit, and gives the sum of what they have become.
// A register of floats is two steps: lanes 0, 1, 4 and 5 share a scale, and so do the others.
template <class Run> INLINE float round_runs(const Floats* x, int count, Run* out) {
  auto shared = [](Floats v, auto combine) {
    return v = combine(v, swap_lanes<1>(v)), combine(v, swap_lanes<4>(v));
  };
  Floats sum = {};
  for (Run* run = out; run < out + count; run++, x += Run::kSteps / 2) {
    Floats reach = magnitude(x[0]);
    if constexpr (Run::kSteps == 2) {
      reach = 0.5f * (shared(reach, plus) + magnitude(shared(x[0], plus)));
    } else {
      UNROLL for (int i = 1; i < Run::kSteps / 2; i++) reach = max(reach, magnitude(x[i]));
      reach = shared(reach, [](Floats a, Floats b) { return max(a, b); });
    }
    const Ints scales = round_to_ints(reach * (1 / Run::kReach) + 0.501f);
    const Floats gain = 1 / to_floats(scales);
    UNROLL for (int i = 0; i < Run::kSteps / 2; i++) {
      const Ints rounded = round_to_ints(x[i] * gain);
      const __m256i shorts = _mm256_packs_epi32((__m256i)rounded, (__m256i)rounded);
      const Ints bytes = (Ints)_mm256_packs_epi16(shorts, shorts);
      run->words[2 * i] = bytes[0], run->words[2 * i + 1] = bytes[4];
      sum += to_floats(rounded) * to_floats(scales);
    }
    run->scales = uint32_t(scales[0]) | uint32_t(scales[2]) << 16;
  }
  return total(sum);
}

// Adds the products of each step's `codes`, which differ by lane, with each row's run_of(row).
template <int kRows, class RunOf>
INLINE void add_run(const Wide<Ints>* codes, RunOf run_of, bool is_first, Wide<Ints>* sums) {
  constexpr int kSteps = std::remove_reference_t<decltype(*run_of(0))>::kSteps;
  // In assembly, or GCC hoists the products and spills the sums.
  auto add = [](Shorts& sum, Ints codes, Ints bytes) {
    Shorts pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+x"(sum), "=x"(pairs)
        : "x"(codes), "x"(bytes));
  };
  Wide<Shorts> shorts[kRows];
  auto step = [&](int r, int step) __attribute__((always_inline)) {
    const Ints bytes = run_of(r)->words[step] + Ints{};
    UNROLL for (int v = 0; v < kWide; v++) {
      if (step) add(shorts[r][v], codes[step][v], bytes);
      else shorts[r][v] = byte_products((Shorts)codes[step][v], (Shorts)bytes);
    }
  };
  auto widen = [&](int r) __attribute__((always_inline)) {
    const Shorts scales = (Shorts)(run_of(r)->scales + Ints{});
    UNROLL for (int v = 0; v < kWide; v++) {
      sums[r][v] = is_first ? products(shorts[r][v], scales)
                            : add_products(sums[r][v], shorts[r][v], scales);
    }
  };
  if constexpr (kSteps == 8) {  // the whole of a group, so the int16 sums can have the registers
    UNROLL for (int i = 0; i < kSteps; i++) UNROLL for (int r = 0; r < kRows; r++) step(r, i);
    UNROLL for (int r = 0; r < kRows; r++) widen(r);
  } else {
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int i = 0; i < kSteps; i++) step(r, i);
      widen(r);
    }
  }
}

}  // namespace
}  // namespace la_jax
