// AVX2 with AVX-VNNI's dot products: Intel's laptops and desktops since Alder Lake.
#include "kernels.h"

#if LA_JAX_AVX_VNNI
#include "avx256.h"

namespace la_jax {
namespace {

// In assembly, which needs no flag that an older compiler would refuse. The tests emulate both.
#ifndef DOT_PRODUCT
#define DOT_PRODUCT(name, sum, a, b) \
  asm("%{vex%} " #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif
INLINE Ints add_products(Ints sum, Shorts a, Shorts b) {
  DOT_PRODUCT(vpdpwssd, sum, a, b);
  return sum;
}
INLINE Ints add_quads(Ints sum, Shorts codes, Shorts bytes) {
  DOT_PRODUCT(vpdpbusd, sum, codes, bytes);
  return sum;
}

}  // namespace
}  // namespace la_jax

#include "x86.h"
//
#include "attention_gradients.h"
#include "integer_attention.h"
#include "tile_matmul.h"
#include "transposed_matmul.h"

const la_jax::Kernels la_jax::kAvxVnni = {
    "avx_vnni", matmul<InTiles>, attention<InBytes>, matmul_transposed, attention_gradients};
#endif
