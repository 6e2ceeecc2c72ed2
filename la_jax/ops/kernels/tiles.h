// The innermost product: a tile of decoded weight rows times a panel of rounded input rows.
#pragma once

#include "operands.h"

namespace la_jax {
namespace {

constexpr int kLanes = kBytes / 16;    // input rows in a vector
constexpr int kPanelRows = kLanes * kTileVectors;
constexpr int kStep = kLanes * kLaneDepth;  // int16 in an operand

// One chunk of kTileOutputs weight rows.
struct alignas(64) TileChunk {
  int16_t values[kTileOutputs][kChunk];
  float units[kTileOutputs];
};

// One chunk of kPanelRows input rows, in the order in which the tile reads them.
struct alignas(64) PanelChunk {
  int16_t values[kChunk / kLaneDepth][kTileVectors][kStep];
  float units[kPanelRows][4];  // once for each of a lane's four sums
};

void fill_panel(const Band& m, int64_t panel, int64_t chunks, void (*arrange)(int16_t*),
                PanelChunk* out) {
  const Inputs inputs(m.x, m.depth);
  uint8_t spare[Inputs::kChunkBytes];
  for (int64_t chunk = 0; chunk < chunks; chunk++) {
    for (int r = 0; r < kPanelRows; r++) {
      alignas(64) int16_t values[kChunk];
      const int64_t row = m.places[min(panel * kPanelRows + r, m.rows - 1)];
      const float unit = round_inputs(inputs.chunk(row, chunk, spare), values);
      store(out[chunk].units[r], unit - Floats4{});
      arrange(values);
      encode_inputs(values, kChunk);
      for (int step = 0; step < kChunk / kLaneDepth; step++) {
        memcpy(out[chunk].values[step][r / kLanes] + r % kLanes * kLaneDepth,
               values + step * kLaneDepth, 2 * kLaneDepth);
      }
    }
  }
}

template <class Format>
void fill_tile(const Band& m, int64_t output, int64_t first, int64_t chunks, TileChunk* out) {
  const Weights<Format> weights(m.weights, m.depth);
  uint8_t spare[weights.kChunkBytes];
  for (int r = 0; r < kTileOutputs; r++) {
    const int64_t row = min(output + r, m.outputs - 1);
    typename Format::Scaling scalings[kSlabChunks];  // first, so that their long chains overlap
    for (int64_t c = 0; c < chunks; c++) {
      scalings[c] = Format::scaling(weights.chunk(row, first + c, spare));
    }
    for (int64_t c = 0; c < chunks; c++) {
      int16_t* values = out[c].values[r];
      Format::decode(weights.chunk(row, first + c, spare), scalings[c],
                     [=](int at, Shorts w) { store(values + at, w); });
      encode_weights(values, kChunk);
      out[c].units[r] = scalings[c].unit;
    }
  }
}

// Weight bytes to pull into the cache while a tile is being multiplied.
struct Lookahead {
  uintptr_t address, stride;
};

// Adds tile * panel over `depth` to the results.
template <int kVectors, bool kLooksAhead>
void multiply_tile(const TileChunk* tile, const PanelChunk* panel, int64_t depth, Lookahead ahead,
                   Floats (&results)[kTileVectors][kTileOutputs]) {
  for (; depth > 0; depth -= kChunk, tile++, panel++) {
    Sum sums[kVectors][kTileOutputs] = {};
    int64_t step = 0;
    do {  // in whole runs of kBytes, within which the order is the format's
      UNROLL for (int i = 0; i < kBytes / kLaneDepth; i++, step++) {
        if (kLooksAhead) prefetch<kSecondCache>(ahead.address += ahead.stride);
        Operand x[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) x[v] = load<Operand>(panel->values[step][v]);
        UNROLL for (int r = 0; r < kTileOutputs; r++) {
          Operand w = weight_operand(tile->values[r] + step * kLaneDepth);
          UNROLL for (int v = 0; v < kVectors; v++) sums[v][r] = add_operands(sums[v][r], w, x[v]);
        }
      }
    } while (step * kLaneDepth < min<int64_t>(depth, kChunk));
    UNROLL for (int v = 0; v < kVectors; v++) {
      Floats units = load<Floats>(panel->units[v * kLanes]);
      UNROLL for (int r = 0; r < kTileOutputs; r++) {
        results[v][r] += sum_to_floats(sums[v][r]) * (units * tile->units[r]);
      }
    }
  }
}

// Sums the four floats of each lane of a, b, c and d, giving [a, b, c, d] in that lane.
INLINE Floats lane_totals(Floats a, Floats b, Floats c, Floats d) {
  return add_pairs(add_pairs(a, b), add_pairs(c, d));
}

// Multiplies a tile by a panel, and writes to the output or, past the first slab, adds to it.
void apply_tile(const Band& m, const TileChunk* tile, const PanelChunk* panel, int64_t depth,
                int64_t row, int64_t output, bool add, Lookahead ahead) {
  int rows = min<int64_t>(kPanelRows, m.rows - row);
  int outputs = min<int64_t>(kTileOutputs, m.outputs - output);
  Floats results[kTileVectors][kTileOutputs];
  UNROLL for (auto& vector : results) UNROLL for (Floats& result : vector) result = Floats{};
  with_constant<kTileVectors>(ceil_div(rows, kLanes), [&](auto vectors) {
    if (ahead.stride) return multiply_tile<vectors.value, true>(tile, panel, depth, ahead, results);
    multiply_tile<vectors.value, false>(tile, panel, depth, ahead, results);
  });
  UNROLL for (int first = 0; first < kTileOutputs; first += 4) {
    float totals[kPanelRows][4];
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      auto at = [&](int i) { return results[v][min(first + i, kTileOutputs - 1)]; };
      store(totals[v * kLanes], lane_totals(at(0), at(1), at(2), at(3)));
    }
    auto write = [&](int count) {
      for (int r = 0; r < rows; r++) {
        float* out = m.out + m.places[row + r] * m.outputs + output + first;
        for (int i = 0; i < count; i++) out[i] = totals[r][i] + (add ? out[i] : 0);
      }
    };
    outputs == kTileOutputs ? write(min(4, kTileOutputs - first)) : write(min(4, outputs - first));
  }
}

}  // namespace
}  // namespace la_jax
