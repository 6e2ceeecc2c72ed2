// AVX2 with FMA and F16C: Haswell, Zen and later.
#if defined(__x86_64__)
#include "avx256.h"

namespace la_jax {
namespace {

INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
#if defined(__clang__)
  return sum + products(a, b);
#else
  Ints pairs;  // in one piece, or GCC hoists the products and spills the sums
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "xm"(b));
  return sum;
#endif
}

}  // namespace
}  // namespace la_jax

#include "x86.h"
//
#include "attention_gradients.h"
#include "quartet_attention.h"
#include "strip_matmul.h"
#include "transposed_matmul.h"

const la_jax::Kernels la_jax::kAvx2 = {
    "avx2", matmul<InStrips>, attention<InQuartets>, matmul_transposed, attention_gradients};
#endif
