// A matmul's inputs and weights, as the kernels read them.
#pragma once

#include "formats.h"

namespace la_jax {
namespace {

constexpr int64_t kBandRows = 1024;

// As many input rows as stay in the last cache once rounded. Rows of zeros are left out, so that a
// caller's padding costs nothing.
struct Band : Matmul {
  int64_t places[kBandRows];  // each row's place in x and out
};

// A matrix whose rows are read a chunk at a time. A row's last chunk is padded with zeros.
template <int kBlockWeights, int kBlockBytes> struct Chunked {
  static constexpr int kChunkBytes = kChunk / kBlockWeights * kBlockBytes;
  Chunked(const void* bytes, int64_t depth)
      : bytes(static_cast<const uint8_t*>(bytes)), row_bytes(depth / kBlockWeights * kBlockBytes) {}

  // Whether a matrix of this shape takes exactly so many bytes.
  static bool fill(int64_t bytes, int64_t rows, int64_t depth) {
    return depth % kBlockWeights == 0 && bytes == rows * Chunked(nullptr, depth).row_bytes;
  }
  INLINE const uint8_t* chunk(int64_t row, int64_t index, uint8_t (&spare)[kChunkBytes]) const {
    const uint8_t* start = bytes + row * row_bytes + index * kChunkBytes;
    int64_t left = row_bytes - index * kChunkBytes;
    if (kBlockWeights == kChunk || __builtin_expect(left >= kChunkBytes, 1)) return start;
    memset(spare, 0, kChunkBytes);
    return static_cast<uint8_t*>(memcpy(spare, start, left));
  }
  const uint8_t* bytes;
  int64_t row_bytes;
};
template <class Format> using Weights = Chunked<Format::kBlockWeights, Format::kBlockBytes>;
using Inputs = Chunked<1, sizeof(float)>;

thread_local Scratch rounded_inputs;

// Bytes to pull into the cache, a little at a time, while weights are decoded and multiplied.
constexpr int kDecodingFetches = 3;  // for each chunk of a row
struct Lookahead {
  INLINE void fetch(int times = 1) {
    UNROLL for (int i = 0; i < times; i++) prefetch<kSecondCache>(address += stride);
  }
  uintptr_t address;
  int64_t stride;
};

}  // namespace
}  // namespace la_jax
