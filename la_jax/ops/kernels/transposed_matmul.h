// Matmul's backward pass: the same tiles, filled with the weights' columns in place of their rows.
//
// The depth now runs down the stored matrix, so a square of 256 by 256 weights shares one unit.
#pragma once

#include "matmul.h"
#include "short_tiles.h"

namespace la_jax {
namespace {

typedef int16_t Shorts8 __attribute__((vector_size(16)));

// Three perfect shuffles transpose eight rows of eight.
INLINE void transpose(Shorts8 (&rows)[8]) {
  UNROLL for (int round = 0; round < 3; round++) {
    Shorts8 mixed[8];
    UNROLL for (int i = 0; i < 4; i++) {
      const Shorts8 a = rows[i], b = rows[i + 4];
      mixed[2 * i] = Shorts8{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
      mixed[2 * i + 1] = Shorts8{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
    }
    UNROLL for (int i = 0; i < 8; i++) rows[i] = mixed[i];
  }
}

constexpr int kSquareTiles = (kChunk + kTileOutputs - 1) / kTileOutputs;
constexpr int kSquares = 4;  // decoded at once: about 500 KB, for the second cache
typedef ShortTiles::TileChunk SquareTiles[kSquareTiles][kSquares];

// Decodes the chunk `column` of the 256 weight rows from `first` on, into place `at` of each tile.
template <class Format>
void fill_square(const Matmul& m, int64_t column, int64_t first, int at, SquareTiles& tiles) {
  const Weights<Format> weights(m.weights, m.outputs);
  uint8_t spare[weights.kChunkBytes];
  auto row_of = [&](int r) { return min(first + r, m.depth - 1); };  // the rest meet zeros
  alignas(64) int16_t places[kChunk], rows[8][kChunk];
  for (int i = 0; i < kChunk; i++) places[i] = i;
  Format::arrange(places);

  typename Format::Scaling scalings[kChunk];
  float unit = 0;
  for (int r = 0; r < kChunk; r++) {
    const uintptr_t ahead = uintptr_t(weights.bytes) + (first + r + 16) * weights.row_bytes;
    UNROLL for (int i = 0; i < weights.kChunkBytes + 63; i += 64) {
      prefetch<kSecondCache>(ahead + column * weights.kChunkBytes + i);
    }
    scalings[r] = Format::scaling(weights.chunk(row_of(r), column, spare));
    const float own = __builtin_fabsf(scalings[r].unit);
    if (own > unit || own != own) unit = own;  // a NaN stays
  }
  const float gain = gain_to(32767, unit);
  for (int r = 0; r < kChunk; r += 8) {
    for (int i = 0; i < 8; i++) {
      const auto& scaling = scalings[r + i];
      const Shorts share = int16_t(round_to_ints(splat(scaling.unit * gain))[0]) - Shorts{};
      Format::decode(weights.chunk(row_of(r + i), column, spare), scaling,
                     [&](int to, Shorts w) { store(rows[i] + to, fraction_of(w, share)); });
    }
    for (int c = 0; c < kChunk; c += 8) {
      Shorts8 part[8];
      UNROLL for (int i = 0; i < 8; i++) part[i] = load<Shorts8>(rows[i] + c);
      transpose(part);
      UNROLL for (int i = 0; i < 8; i++) {
        const unsigned place = places[c + i];
        store(tiles[place / kTileOutputs][at].values[place % kTileOutputs] + r, part[i]);
      }
    }
  }
  for (int i = 0; i < kSquareTiles * kTileOutputs; i++) {
    ShortTiles::TileChunk& tile = tiles[i / kTileOutputs][at];
    if (i >= kChunk) memset(tile.values[i % kTileOutputs], 0, sizeof tile.values[0]);
    encode_weights(tile.values[i % kTileOutputs], kChunk);
    tile.units[i % kTileOutputs] = unit;
  }
}

typedef void FillSquare(const Matmul&, int64_t column, int64_t first, int at, SquareTiles&);

// Gives the 256 outputs of `column`, for the input rows from `from` up to `to`.
bool multiply_column(const Band& m, FillSquare fill, const ShortTiles::PanelChunk* panels,
                     int64_t column, int64_t from, int64_t to) {
  static thread_local Scratch scratch;
  SquareTiles* const tiles = scratch.get<SquareTiles>(1);
  if (!tiles) return false;
  const int64_t chunks = ceil_div(m.depth, kChunk), end = min(m.outputs, (column + 1) * kChunk);
  for (int64_t first = 0; first < chunks; first += kSquares) {
    const int64_t depth = min<int64_t>(kSquares * kChunk, m.depth - first * kChunk);
    for (int at = 0; at * kChunk < depth; at++) fill(m, column, (first + at) * kChunk, at, *tiles);
    for (int64_t row = from; row < to; row += kPanelRows) {
      const ShortTiles::PanelChunk* panel = panels + row / kPanelRows * chunks + first;
      Lookahead ahead = {uintptr_t(panel + chunks),
                         ceil_div(sizeof *panel, kSquareTiles * ShortTiles::kFetches)};
      for (int64_t t = 0, output = column * kChunk; output < end; t++, output += kTileOutputs) {
        apply_tile<ShortTiles>(m, (*tiles)[t], panel, depth, row, output, end, first > 0, ahead);
        ahead.address += kSquares * ShortTiles::kFetches * ahead.stride;
      }
    }
  }
  return true;
}

const char* multiply_transposed(const Band& m, FillSquare fill, const Threads& threads) {
  const auto* panels = rounded_panels<ShortTiles, F32>(m, threads);
  if (!panels) return "out of memory";
  // With more threads than columns, the rows are shared out too, and each part decodes again.
  const int64_t columns = ceil_div(m.outputs, kChunk), panel_count = ceil_div(m.rows, kPanelRows);
  const int64_t each = ceil_div(panel_count, ceil_div(threads.count, columns)) * kPanelRows;
  std::atomic<bool> failed{false};
  parallel_for(threads, columns * ceil_div(m.rows, each), [&](int64_t task) {
    const int64_t from = task / columns * each, to = min(from + each, m.rows);
    if (!multiply_column(m, fill, panels, task % columns, from, to)) failed = true;
  });
  return failed ? "out of memory" : nullptr;
}

const char* matmul_transposed(const Matmul& whole, const Threads& threads) {
  return in_bands(whole, [&](auto format, const Band& m) -> const char* {
    using Format = decltype(format);
    if (!Weights<Format>::fill(m.weight_bytes, m.depth, m.outputs)) return kWrongSize;
    return m.rows && m.outputs ? multiply_transposed(m, fill_square<Format>, threads) : nullptr;
  });
}

}  // namespace
}  // namespace la_jax
