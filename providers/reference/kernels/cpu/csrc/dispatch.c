/* Finds the instruction sets that this processor and operating system support. */
#include <string.h>

#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Asked once: CPUID traps to the hypervisor in a virtual machine. */
static int f16c;

__attribute__((constructor)) static void detect_f16c(void) {
    unsigned a, b, c, d;
    f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

static const isa_kernels *supported(int index) {
    const isa_kernels *found[4];
    int count = 0;
#if defined(__x86_64__)
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi"))
        found[count++] = &isa_avx512_bf16;
    if (avx512) found[count++] = &isa_avx512;
    if (avx2) found[count++] = &isa_avx2;
#elif defined(__aarch64__)
    found[count++] = &isa_neon;
#endif
    found[count++] = &isa_portable;
    return index >= 0 && index < count ? found[index] : NULL;
}

const char *lw_isa(int index) {
    const isa_kernels *isa = supported(index);
    return isa ? isa->name : NULL;
}

const isa_kernels *find_isa(const char *name) {
    const isa_kernels *isa;
    for (int index = 0; (isa = supported(index)); index++)
        if (!strcmp(isa->name, name)) break;
    return isa;
}
