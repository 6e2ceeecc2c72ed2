// Attention in 8 bits on AVX2: keys and values are rounded in quartets.
#pragma once

#include "integer_attention.h"
#include "quartets.h"

namespace la_jax {
namespace {

struct InQuartets : InBytes {
  using Run = ScaledRun<8>;
  static constexpr int kTileRows = kRunRows;
  static constexpr float kLargestScale = 1000;  // keeps the largest head's sum within an int32

  static int64_t words_for(int64_t numbers) { return numbers / Run::kLength * sizeof(Run) / 4; }
  static INLINE float unit(float peak, float) { return Run::least_unit(peak, kLargestScale); }

  static INLINE int32_t round(Channels x, float gain, int32_t* words) {
    for (int v = 0; v < x.count; v++) x.vectors[v] *= gain;
    return round_runs(x.vectors, x.count, reinterpret_cast<Run*>(words));
  }

  template <int kRows>
  static INLINE void multiply(const Side& side, int64_t first, const Lanes* lanes, Lanes* sums) {
    const int32_t* words = side.words + first * side.stride;
    for (int64_t at = 0; at < side.depth; at += Run::kLength) {
      auto run_of = [&](int r) { return reinterpret_cast<const Run*>(words + r * side.stride); };
      add_run<kRows>(lanes, run_of, false, sums);
      lanes += Run::kSteps, words += sizeof(Run) / 4;
    }
  }
};

}  // namespace
}  // namespace la_jax
