// Tiles in 8-bit integers: the arithmetic of `int8`.
//
// Both sides have one float unit for each group of 32, so an outlier costs only its own group any
// precision. Weights that are stored as such codes are used as they are.
#pragma once

#include "tiles.h"

namespace la_jax {
namespace {

// Integers that are added to this float's bits add to its value, so a sum needs no conversion.
constexpr float kWhole = 3 << 22;

// With `kOffsets` the weights are small codes, and each group has an offset to take off.
template <bool kOffsets> struct ByteTiles {
  static constexpr int kHalfSteps = kHalf / 16, kFetches = 2 * kHalfSteps;

  struct alignas(64) TileChunk {
    uint8_t values[kTileOutputs][kChunk];
    struct { Floats4 unit, minus_whole, offset; } scales[2][kTileOutputs];
  };
  struct alignas(64) PanelChunk {
    struct {
      int8_t values[kHalfSteps][kTileVectors][kBytes];
      Floats4 units[kPanelRows];
      Floats4 sums[kPanelRows];  // of the bytes; without offsets, what a sum starts from
    } halves[2];
  };

  template <class Format> static void fill_panel(const uint8_t* floats, int r, PanelChunk& out) {
    auto read = [floats](int at) { return load<Floats>(floats + 4 * at); };
    const auto x = Format::kGrouped ? RoundedGroups(read) : RoundedGroups(SpreadChunk(read));
    alignas(64) int8_t values[kChunk];
    in_halves(x.bytes, [&](int at, Shorts bytes) { store(values + at, bytes); });
    UNROLL for (int h = 0; h < 2; h++) {
      auto& half = out.halves[h];
      UNROLL for (int step = 0; step < kHalfSteps; step++) {
        memcpy(half.values[step][r / kLanes] + r % kLanes * 16, values + h * kHalf + step * 16, 16);
      }
      half.units[r] = x.units[h];
      half.sums[r] = kOffsets ? x.sums[h] : kWhole - float(128 - kByteShift) * x.sums[h];
    }
  }

  template <class Format, class Chunk>
  static INLINE void fill_tile(Chunk chunk, int64_t chunks, int r, Lookahead& ahead,
                               TileChunk* out) {
    for (int64_t c = 0; c < chunks; c++) {
      ahead.fetch(kDecodingFetches);
      ByteChunk weights;
      weights.bytes = out[c].values[r];
      Format::to_bytes(chunk(c), weights);
      UNROLL for (int h = 0; h < 2; h++) {
        auto& scales = out[c].scales[h][r];
        scales.unit = (Floats4)((Ints4)weights.units[h] & ~3);  // so that the product is exact
        scales.minus_whole = scales.unit * -kWhole;
        if (kOffsets) scales.offset = weights.offsets[h];
      }
    }
  }

  template <int kVectors>
  static INLINE void multiply(const TileChunk& tile, const PanelChunk& panel, int64_t depth,
                              Lookahead& ahead, Results& results) {
    auto in_each_lane = [](const Floats4& four) { return (Floats)repeat_lane(&four); };
    ROLLED for (int h = 0; h < 2; h++) {
      asm volatile("" ::: "memory");  // or GCC copies the results to the stack and back
      const auto& half = panel.halves[h];
      auto of_vector = [](const Floats4* rows, int v) { return load<Floats>(rows + v * kLanes); };
      Ints sums[kVectors][kTileOutputs];
      UNROLL for (int v = 0; v < kVectors; v++) {
        const Ints start = (Ints)(kOffsets ? splat(kWhole) : of_vector(half.sums, v));
        UNROLL for (Ints& sum : sums[v]) sum = start;
      }
      ROLLED for (int step = 0; step < kHalfSteps; step++) {
        ahead.fetch();
        Shorts x[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) x[v] = load<Shorts>(half.values[step][v]);
        UNROLL for (int r = 0; r < kTileOutputs; r++) {
          const Shorts w = repeat_lane(tile.values[r] + h * kHalf + step * 16);
          UNROLL for (int v = 0; v < kVectors; v++) sums[v][r] = add_quads(sums[v][r], w, x[v]);
        }
      }
      UNROLL for (int r = 0; r < kTileOutputs; r++) {
        const auto& scales = tile.scales[h][r];
        const Floats unit = in_each_lane(scales.unit), less = in_each_lane(scales.minus_whole);
        UNROLL for (int v = 0; v < kVectors; v++) {
          Floats product = fused((Floats)sums[v][r], unit, less);
          if (kOffsets) product -= in_each_lane(scales.offset) * of_vector(half.sums, v);
          results[v][r] += product * of_vector(half.units, v);
        }
      }
    }
  }
};

}  // namespace
}  // namespace la_jax
