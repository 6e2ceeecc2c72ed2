// The innermost product: a tile of decoded weight rows times a panel of rounded input rows.
//
// Each 128 bits of a register hold one input row's four partial sums. The arithmetic is a `Tiles`,
// from a file that ends in _tiles.h. It has a `TileChunk` and a `PanelChunk`, a function that fills
// one row of each, and `multiply`, which fetches ahead `kFetches` times a chunk.
#pragma once

#include "operands.h"

namespace la_jax {
namespace {

constexpr int kLanes = kBytes / 16;  // input rows in a vector
constexpr int kPanelRows = kLanes * kTileVectors;

typedef Floats Results[kTileVectors][kTileOutputs];

template <class Tiles, class Format>
void fill_panel(const Band& m, int64_t panel, int64_t chunks, typename Tiles::PanelChunk* out) {
  const Inputs inputs(m.x, m.depth);
  uint8_t spare[Inputs::kChunkBytes];
  for (int r = 0; r < kPanelRows; r++) {
    const int64_t row = m.places[min(panel * kPanelRows + r, m.rows - 1)];
    for (int64_t c = 0; c < chunks; c++) {
      Tiles::template fill_panel<Format>(inputs.chunk(row, c, spare), r, out[c]);
    }
  }
}

// Null if there is no memory for them.
template <class Tiles, class Format>
const typename Tiles::PanelChunk* rounded_panels(const Band& m, const Threads& threads) {
  const int64_t count = ceil_div(m.rows, kPanelRows), chunks = ceil_div(m.depth, kChunk);
  auto* panels = rounded_inputs.get<typename Tiles::PanelChunk>(count * chunks);
  if (!panels) return nullptr;
  parallel_for(threads, count,
               [&](int64_t p) { fill_panel<Tiles, Format>(m, p, chunks, panels + p * chunks); });
  return panels;
}

template <class Tiles, class Format>
void fill_tile(const Band& m, int64_t output, int64_t first, int64_t chunks, Lookahead ahead,
               typename Tiles::TileChunk* out) {
  const Weights<Format> weights(m.weights, m.depth);
  uint8_t spare[weights.kChunkBytes];
  for (int r = 0; r < kTileOutputs; r++) {
    const int64_t row = min(output + r, m.outputs - 1);
    auto chunk = [&](int64_t c) { return weights.chunk(row, first + c, spare); };
    Tiles::template fill_tile<Format>(chunk, chunks, r, ahead, out);
  }
}

template <class Tiles, int kVectors>
__attribute__((noinline)) void multiply_tile(const typename Tiles::TileChunk* tile,
                                             const typename Tiles::PanelChunk* panel,
                                             int64_t depth, Lookahead ahead, Results& results) {
  for (; depth > 0; depth -= kChunk) {
    Tiles::template multiply<kVectors>(*tile++, *panel++, min<int64_t>(depth, kChunk), ahead,
                                       results);
  }
}

// Sums the four floats of each lane of a, b, c and d, giving [a, b, c, d] in that lane.
INLINE Floats lane_totals(Floats a, Floats b, Floats c, Floats d) {
  return add_pairs(add_pairs(a, b), add_pairs(c, d));
}

// Multiplies a tile by a panel, and writes to the output or, past the first slab, adds to it.
// Outputs from `end` on are left alone.
template <class Tiles>
void apply_tile(const Band& m, const typename Tiles::TileChunk* tile,
                const typename Tiles::PanelChunk* panel, int64_t depth, int64_t row, int64_t output,
                int64_t end, bool add, Lookahead ahead) {
  int rows = min<int64_t>(kPanelRows, m.rows - row);
  int outputs = min<int64_t>(kTileOutputs, end - output);
  for (int r = 0; r < rows; r++) {
    prefetch<kSecondCache>(uintptr_t(m.out + m.places[row + r] * m.outputs + output + outputs - 1));
  }
  Results results;
  UNROLL for (auto& vector : results) UNROLL for (Floats& result : vector) result = Floats{};
  with_constant<kTileVectors>(ceil_div(rows, kLanes), [&](auto vectors) {
    multiply_tile<Tiles, vectors.value>(tile, panel, depth, ahead, results);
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
