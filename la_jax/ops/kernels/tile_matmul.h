// Several input rows times the weights: a tile of weight rows is decoded to the cache, and meets
// every panel of input rows there.
#pragma once

#include "byte_tiles.h"
#include "matmul.h"
#include "short_tiles.h"

namespace la_jax {
namespace {

// Weight rows decoded at once, kSlabChunks of each: 384 KB, for the second cache.
constexpr int kBlockOutputs = 768 / kSlabChunks;
constexpr int kTiles = kBlockOutputs / kTileOutputs;

// The depth, cut into slabs of about equal length.
struct Slabs {
  explicit Slabs(int64_t depth)
      : chunks(ceil_div(depth, kChunk)), length(ceil_div(chunks, ceil_div(chunks, kSlabChunks))) {}
  int64_t chunks, length;
};

// Room for a thread's decoded weights, in either arithmetic.
thread_local ShortTiles::TileChunk decoded_tiles[kTiles][kSlabChunks];

// A band of inputs, rounded into panels, on its way past the weights.
template <class Tiles, class Format> struct Tiled {
  using TileChunk = typename Tiles::TileChunk;
  using PanelChunk = typename Tiles::PanelChunk;
  static constexpr int kTileFetches = kTileOutputs * kDecodingFetches;
  static_assert(sizeof(TileChunk) <= sizeof decoded_tiles[0][0]);

  // One tile and one panel, over the slab that starts at chunk `first`. The first panel decodes.
  INLINE void multiply_slab(TileChunk* tile, int64_t output, int64_t first, int64_t row,
                            Lookahead& ahead) const {
    const int64_t depth = min(slabs.length * kChunk, m.depth - first * kChunk);
    const int64_t chunks = ceil_div(depth, kChunk);
    if (row == 0) {
      fill_tile<Tiles, Format>(m, output, first, chunks, ahead, tile);
      ahead.address += chunks * kTileFetches * ahead.stride;
    }
    const PanelChunk* panel = panel_of(row) + first;
    apply_tile<Tiles>(m, tile, panel, depth, row, output, m.outputs, first > 0, ahead);
    ahead.address += chunks * Tiles::kFetches * ahead.stride;
  }
  const PanelChunk* panel_of(int64_t row) const { return panels + row / kPanelRows * slabs.chunks; }

  // With many rows, arithmetic is the limit: kBlockOutputs weight rows stay decoded for all of
  // them. Each panel fetches the next.
  void multiply_many(int64_t from) const {
    TileChunk* const tiles = reinterpret_cast<TileChunk*>(decoded_tiles);
    const int64_t tile_count = min<int64_t>(kTiles, ceil_div(m.outputs - from, kTileOutputs));
    for (int64_t first = 0; first < slabs.chunks; first += slabs.length) {
      for (int64_t row = 0; row < m.rows; row += kPanelRows) {
        Lookahead ahead = {uintptr_t(panel_of(row) + first) + slabs.chunks * sizeof(PanelChunk),
                           ceil_div(sizeof(PanelChunk), kTiles * Tiles::kFetches)};
        for (int64_t t = 0; t < tile_count; t++) {
          multiply_slab(tiles + t * slabs.length, from + t * kTileOutputs, first, row, ahead);
        }
      }
    }
  }

  // With few rows, memory is the limit: go through it in order, fetching the next tile meanwhile.
  void multiply_few(int64_t from, int64_t to) const {
    const Weights<Format> weights(m.weights, m.depth);
    const int64_t fetches = kTileFetches + ceil_div(m.rows, kPanelRows) * Tiles::kFetches;
    for (int64_t output = from; output < to; output += kTileOutputs) {
      Lookahead ahead = {uintptr_t(weights.bytes) + (output + kTileOutputs) * weights.row_bytes,
                         ceil_div(kTileOutputs * weights.kChunkBytes, fetches)};
      for (int64_t first = 0; first < slabs.chunks; first += slabs.length) {
        for (int64_t row = 0; row < m.rows; row += kPanelRows) {
          multiply_slab(reinterpret_cast<TileChunk*>(decoded_tiles), output, first, row, ahead);
        }
      }
    }
  }

  const Band& m;
  const Slabs slabs;
  const PanelChunk* panels;
};

template <class Tiles, class Format>
const char* multiply_rows(const Band& m, const Threads& threads) {
  const Tiled<Tiles, Format> tiled = {m, Slabs(m.depth), rounded_panels<Tiles, Format>(m, threads)};
  if (!tiled.panels) return "out of memory";
  if (m.rows <= kFewRows) {
    each_run(m.outputs, kTileOutputs, threads,
             [&](int64_t from, int64_t to) { tiled.multiply_few(from, to); });
  } else {
    parallel_for(threads, ceil_div(m.outputs, kBlockOutputs),
                 [&](int64_t block) { tiled.multiply_many(block * kBlockOutputs); });
  }
  return nullptr;
}

struct InTiles {
  template <class Format>
  static const char* multiply(const Band& m, bool in_bytes, const Threads& threads) {
    return in_bytes ? multiply_rows<ByteTiles<(Format::kCodeBits < 8)>, Format>(m, threads)
                    : multiply_rows<ShortTiles, Format>(m, threads);
  }
};

}  // namespace
}  // namespace la_jax
