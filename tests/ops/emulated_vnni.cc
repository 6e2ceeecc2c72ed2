// The AVX-VNNI kernels for a CPU that has only AVX2, with their two instructions spelt out.
#include <immintrin.h>

template <class Sum, class Operand> Sum vpdpwssd(Sum sum, Operand a, Operand b) {
  return (Sum)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
}

// The bytes of `a` have no sign, and those of `b` have one.
template <class Sum, class Operand> Sum vpdpbusd(Sum sum, Operand a, Operand b) {
  const auto unsigned_a = (__v16hu)a;
  const auto signed_b = (__v16hi)b;
  sum = vpdpwssd(sum, (__v16hi)(unsigned_a & 255), signed_b << 8 >> 8);
  return vpdpwssd(sum, (__v16hi)(unsigned_a >> 8), signed_b >> 8);
}

#define LA_JAX_AVX_VNNI 1
#define DOT_PRODUCT(name, sum, a, b) sum = name(sum, a, b)
#include "avx_vnni.cc"

const la_jax::Kernels* la_jax::available(int index) { return index ? nullptr : &kAvxVnni; }
