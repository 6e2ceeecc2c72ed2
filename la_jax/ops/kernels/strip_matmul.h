// Several input rows times the weights, on AVX2: a strip of weights is decoded to the first cache,
// and the rows go past it.
#pragma once

#include <atomic>

#include "byte_strips.h"
#include "matmul.h"
#include "short_strips.h"

namespace la_jax {
namespace {

// A chunk of this many rows stays in the second cache for this many strips, with their results.
constexpr int kPassRows = 320, kPassStrips = 4;

thread_local Wide<Floats> strip_results[kPassStrips][kPassRows];
thread_local Scratch decoded_strips;

// Some rows of a band on their way past a strip.
template <class Strips> struct Pass {
  __attribute__((noinline)) void multiply(const typename Strips::Strip& strip, int64_t chunk,
                                          int64_t output, Lookahead ahead,
                                          Wide<Floats>* results) const {
    const auto* const x = inputs + chunk * m.rows + first;
    const int64_t left = m.depth - chunk * kChunk;
    if (chunk == 0) memset(results, 0, rows * sizeof *results);
    for (int r = 0; r < rows; r += kRunRows) {
      with_constant<kRunRows>(rows - r, [&](auto tile) __attribute__((always_inline)) {
        Strips::template multiply<tile.value>(strip, x + r, min<int64_t>(left, kChunk), ahead,
                                              results + r);
      });
      // Written a little at a time, the results wait for no memory.
      for (int i = r; left <= kChunk && i < min(r + kRunRows, rows); i++) {
        float* const out = m.out + m.places[first + i] * m.outputs + output;
        if (output + kStripOutputs <= m.outputs) {
          memcpy(out, results[i], sizeof results[i]);
        } else {
          memcpy(out, results[i], (m.outputs - output) * sizeof(float));
        }
      }
    }
  }

  const Band& m;
  const typename Strips::Row* inputs;  // of the band, chunk by chunk
  int64_t first;
  int rows;
};

// Gives the outputs of a few strips from `from` on, and fetches the next weights meanwhile.
template <class Strips, class Format>
bool multiply_block(const Band& m, const typename Strips::Row* x, int64_t from, int strips) {
  const Weights<Format> weights(m.weights, m.depth);
  const int64_t chunks = ceil_div(m.depth, kChunk), passes = ceil_div(m.rows, kPassRows);
  const int64_t each = ceil_div(m.rows, kRunRows * passes) * kRunRows;
  // The first pass decodes, and keeps the strips if another follows.
  auto* const kept = decoded_strips.get<typename Strips::Strip>(passes > 1 ? chunks * strips : 1);
  if (!kept) return false;
  const int64_t bytes = ceil_div(kStripOutputs * weights.kChunkBytes, passes);
  const int64_t fetches = kStripOutputs * kDecodingFetches + each / kRunRows * kGroups;
  uintptr_t next = uintptr_t(weights.bytes) + (from + strips * kStripOutputs) * weights.row_bytes;
  uint8_t spare[kStripOutputs][weights.kChunkBytes];
  for (int64_t first = 0; first < m.rows; first += each) {
    const Pass<Strips> pass = {m, x, first, int(min(each, m.rows - first))};
    for (int64_t c = 0; c < chunks; c++) {
      for (int s = 0; s < strips; s++, next += bytes) {
        const int64_t output = from + s * kStripOutputs;
        auto& strip = kept[passes > 1 ? c * strips + s : 0];
        Lookahead ahead = {next, ceil_div(bytes, fetches)};
        if (first == 0) {
          StripChunks stored;
          ROLLED for (int r = 0; r < kStripOutputs; r++) {
            stored[r] = weights.chunk(min(output + r, m.outputs - 1), c, spare[r]);
          }
          Strips::template fill_strip<Format>(stored, ahead, strip);
        }
        pass.multiply(strip, c, output, ahead, strip_results[s]);
      }
    }
  }
  return true;
}

template <class Strips, class Format>
const char* multiply_strips(const Band& m, const Threads& threads) {
  const int64_t chunks = ceil_div(m.depth, kChunk);
  auto* const x = rounded_inputs.get<typename Strips::Row>(chunks * m.rows);
  if (!x) return "out of memory";
  parallel_for(threads, ceil_div(m.rows, kRunRows), [&](int64_t task) {
    const Inputs inputs(m.x, m.depth);
    uint8_t spare[Inputs::kChunkBytes];
    for (int64_t r = task * kRunRows; r < min((task + 1) * kRunRows, m.rows); r++) {
      for (int64_t c = 0; c < chunks; c++) {
        Strips::template fill_row<Format>(inputs.chunk(m.places[r], c, spare), x[c * m.rows + r]);
      }
    }
  });
  // With few rows, memory is the limit, and is best read in order.
  const int64_t most = m.rows <= kFewRows ? 1 : kPassStrips;
  std::atomic<bool> failed{false};
  each_run(m.outputs, kStripOutputs, threads, [&](int64_t from, int64_t to) {
    for (; from < to; from += most * kStripOutputs) {
      const int strips = min(most, ceil_div(to - from, kStripOutputs));
      if (!multiply_block<Strips, Format>(m, x, from, strips)) failed = true;
    }
  });
  return failed ? "out of memory" : nullptr;
}

struct InStrips {
  template <class Format>
  static const char* multiply(const Band& m, bool in_bytes, const Threads& threads) {
    return in_bytes ? multiply_strips<ByteStrips<Format::kCodeBits>, Format>(m, threads)
                    : multiply_strips<ShortStrips, Format>(m, threads);
  }
};

}  // namespace
}  // namespace la_jax
