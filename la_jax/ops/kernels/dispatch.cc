// Which kernels this CPU can run. Compiled for the baseline, so it runs anywhere.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace la_jax {

const Kernels* available(int index) {
#if defined(__x86_64__)
  static const bool f16c = [] {  // once: a virtual machine traps each cpuid
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  }();
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  if (avx512 && index-- == 0) return &kAvx512;
#if LA_JAX_AVX_VNNI
  static const bool vnni = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  }();
  if (avx2 && vnni && index-- == 0) return &kAvxVnni;
#endif
  if (avx2 && index-- == 0) return &kAvx2;
#elif defined(__APPLE__)
  if (index == 0) return &kNeon;  // every Arm Mac has the dot product instructions
#else
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) && index == 0) return &kNeon;
#endif
  return nullptr;
}

}  // namespace la_jax
