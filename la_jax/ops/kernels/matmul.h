// Matmul in integers, straight from the weights as the file stores them.
//
// Along the depth, both sides are cut into chunks of 256.
// One input row is multiplied by the stored codes. More rows share a decoding, in the way of
// tile_matmul.h or of strip_matmul.h.
#pragma once

#include <new>

#include "coded.h"
#include "kquants.h"
#include "operands.h"

namespace la_jax {
namespace {

constexpr int64_t kFewRows = 32;
constexpr int kPrefetchBytes = 2048;
constexpr char kWrongSize[] = "the weights' size does not match their shape";

// Goes through both halves of the outputs side by side, so that a long input row, which the
// weights push out of the first cache, is fetched half as often.
template <class Format>
void multiply_row(const Band& m, const typename Format::Row* x, int64_t from, int64_t to) {
  const Weights<Format> weights(m.weights, m.depth);
  const int64_t chunks = ceil_div(m.depth, kChunk), half = (to - from) / 2;
  float* const out = m.out + m.places[0] * m.outputs;
  uint8_t spare[weights.kChunkBytes];
  for (int64_t output = from; output + half < to; output++) {
    RowSum sums[2];
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
      UNROLL for (int side = 0; side < 2; side++) {
        const uint8_t* bytes = weights.chunk(output + side * half, chunk, spare);
        UNROLL for (int at = 0; at < weights.kChunkBytes; at += 64) {
          prefetch<kFirstCache>(uintptr_t(bytes) + kPrefetchBytes + at);
        }
        Format::dot(bytes, x[chunk], sums[side]);
      }
    }
    UNROLL for (int side = 0; side < 2; side++) out[output + side * half] = sums[side].value();
  }
}

// Calls work(from, to) for runs of whole tiles of outputs. Each run starts with nothing fetched, so
// the first ones are long; the last ones are short, so that the threads finish together.
template <class Work>
void each_run(int64_t outputs, int64_t tile, const Threads& threads, Work work) {
  const int64_t runs = 6 * threads.count, tiles = ceil_div(outputs, tile);
  auto start = [=](int64_t run) {
    const double left = double(runs - run) / runs;
    return min(outputs, (tiles - int64_t(tiles * left * left * left)) * tile);
  };
  parallel_for(threads, runs, [&](int64_t run) { work(start(run), start(run + 1)); });
}

template <class Way, class Format> const char* multiply(const Band& m, const Threads& threads) {
  if (!Weights<Format>::fill(m.weight_bytes, m.outputs, m.depth)) return kWrongSize;
  if (m.rows == 0) return nullptr;
  const int64_t chunks = ceil_div(m.depth, kChunk);

  if (m.rows == 1) {
    using Row = typename Format::Row;
    Row* x = rounded_inputs.get<Row>(chunks);
    if (!x) return "out of memory";
    const Inputs inputs(m.x, m.depth);
    uint8_t spare[Inputs::kChunkBytes];
    for (int64_t c = 0; c < chunks; c++) new (x + c) Row(inputs.chunk(m.places[0], c, spare));
    each_run(m.outputs, kTileOutputs, threads,
             [&](int64_t from, int64_t to) { multiply_row<Format>(m, x, from, to); });
    return nullptr;
  }
  // Rounding the weights anew takes more than a few rows to pay for.
  const bool in_bytes = m.bits <= 8 && (Format::kGrouped || m.rows > kFewRows);
  return Way::template multiply<Format>(m, in_bytes, threads);
}

// Calls f with the format that has this id in formats.py. False if there is none.
template <class F> bool with_format(int64_t id, F f) {
  switch (id) {
    case -8: return f(Coded<Mlx<8>>{}), true;
    case -4: return f(Coded<Mlx<4>>{}), true;
    case 0: return f(F32{}), true;
    case 1: return f(F16{}), true;
    case 2: return f(Coded<Q4_0>{}), true;
    case 6: return f(Coded<Q5_0>{}), true;
    case 8: return f(Coded<Q8_0>{}), true;
    case 10: return f(Coded<Q2_K>{}), true;
    case 11: return f(Coded<Q3_K>{}), true;
    case 12: return f(Q4_K{}), true;
    case 13: return f(Q5_K{}), true;
    case 14: return f(Q6_K{}), true;
    case 30: return f(BF16{}), true;
    default: return false;
  }
}

bool is_zero(const float* values, int64_t count) {
  while (count > 0 && values[count - 1] == 0) count--;
  return count == 0;
}

// Calls multiply(format, band) for each band of the inputs.
template <class Multiply> const char* in_bands(const Matmul& whole, Multiply multiply) {
  if (whole.depth < 1) return "the inputs have no channels";
  const char* error = nullptr;
  for (int64_t row = 0; row < whole.rows && !error;) {
    Band m = {whole, {}};
    for (m.rows = 0; m.rows < kBandRows && row < whole.rows; row++) {
      if (is_zero(m.x + row * m.depth, m.depth)) {
        memset(m.out + row * m.outputs, 0, m.outputs * sizeof(float));
      } else {
        m.places[m.rows++] = row;
      }
    }
    auto run = [&](auto format) { error = multiply(format, m); };
    if (!with_format(m.format, run)) error = "no kernel for this weight format";
  }
  return error;
}

template <class Way> const char* matmul(const Matmul& whole, const Threads& threads) {
  return in_bands(whole, [&](auto format, const Band& m) {
    return multiply<Way, decltype(format)>(m, threads);
  });
}

}  // namespace
}  // namespace la_jax
