// What the kernels of one instruction set offer. Nothing here knows about XLA.
#pragma once

#include <cstddef>
#include <cstdint>

namespace la_jax {

// Runs task(context, i) for each i below count, on any threads, and returns when all are done.
struct Threads {
  void (*run)(const void* pool, int64_t count, void (*task)(void*, int64_t), void* context);
  const void* pool;
  int64_t count;  // of threads, at least one
};

// out[rows, outputs] = x[rows, depth] * weights[outputs, depth]^T. Transposed, the weights are
// [depth, outputs], and the products have 16 bits.
struct Matmul {
  const float* x;
  const uint8_t* weights;
  float* out;
  int64_t rows, outputs, depth;
  int64_t format;  // the type's id in formats.py
  int64_t weight_bytes;
  int64_t bits;  // the fewest that the products may have: 16 or 8
};

// Row r attends to the keys [0, visible[r][0]) and [visible[r][1], visible[r][2]).
struct Attention {
  const float* queries;    // [batch, rows, heads, size]
  const float* keys;       // [batch, slots, kv_heads, size]
  const float* values;     // [batch, slots, kv_heads, size]
  const int32_t* visible;  // [batch, rows, 3]
  float* out;              // like the queries
  int64_t batch, rows, heads, slots, kv_heads, size;
  int64_t bits;  // likewise, or 32. With fewer than 32, every row sees the first row's prefix.
};

// A function's gradients with respect to attention's inputs, from that with respect to its `out`,
// which is not read. Each is shaped like its array. They are in float32, whatever the `bits`.
struct AttentionGradients : Attention {
  const float* of_out;
  float *of_queries, *of_keys, *of_values;
};

// Each returns null, or why it refused.
struct Kernels {
  const char* name;
  const char* (*matmul)(const Matmul&, const Threads&);
  const char* (*attention)(const Attention&, const Threads&);
  const char* (*matmul_transposed)(const Matmul&, const Threads&);
  const char* (*attention_gradients)(const AttentionGradients&, const Threads&);
};

// Compilers from before 2021 do not know these instructions.
#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)
#define LA_JAX_AVX_VNNI 1
#endif

extern const Kernels kAvx2, kAvxVnni, kAvx512, kNeon;

// The kernels that this CPU can run, best first; null past the last.
const Kernels* available(int index);

}  // namespace la_jax
