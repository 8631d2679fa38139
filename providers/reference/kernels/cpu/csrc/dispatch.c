/* Finds the instruction sets that this processor and operating system support. */
#include <string.h>

#include "isa.h"

enum { MOST_ISAS = 16 };

/* Best first, and ended by NULL. Found once, since CPUID traps to the hypervisor in a virtual machine. */
static const isa_kernels *supported[MOST_ISAS + 1];
static int count;

static void offer(const isa_kernels *isa, int runs_here) {
    if (runs_here && count < MOST_ISAS) supported[count++] = isa;
}

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

/* Older compilers have no names for the newer features. */
static int cpuid_bit(unsigned leaf, unsigned subleaf, int reg, int bit) {
    unsigned values[4];
    return __get_cpuid_count(leaf, subleaf, values + EAX, values + EBX, values + ECX, values + EDX) &&
           values[reg] >> bit & 1;
}

#if BUILDS_AMX && !defined(may_use_tiles) /* the tests' tiles are software, and need no permission */
#include <sys/syscall.h>
#include <unistd.h>

/* Linux lets a process use the tile registers only once it has asked. Older headers lack these two numbers. */
static int may_use_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA */
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

static void offer_vector_isas(void) {
    __builtin_cpu_init();
    /* The compiler's own checks also ask whether the operating system saves these registers. */
    int f16c = cpuid_bit(1, 0, ECX, 29);
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    int avx512_vnni = avx512 && cpuid_bit(7, 0, ECX, 11);
#if BUILDS_AVX512_BF16
    int vbmi = cpuid_bit(7, 0, ECX, 1), bf16 = cpuid_bit(7, 1, EAX, 5);
#if BUILDS_AMX
    int amx = cpuid_bit(7, 0, EDX, 22) && cpuid_bit(7, 0, EDX, 24) && cpuid_bit(7, 0, EDX, 25); /* bf16, tiles, int8 */
    offer(&isa_amx, avx512_vnni && vbmi && bf16 && amx && may_use_tiles());
#endif
    offer(&isa_avx512_bf16, avx512_vnni && vbmi && bf16);
#endif
    offer(&isa_avx512_vnni, avx512_vnni);
    offer(&isa_avx512, avx512);
#if BUILDS_AVX_VNNI
    offer(&isa_avx_vnni, avx2 && cpuid_bit(7, 1, EAX, 4));
#endif
    offer(&isa_avx2, avx2);
}

#elif defined(__aarch64__)
#if defined(__APPLE__)
#include <sys/sysctl.h>

static int has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}
#define HAS_DOTPROD has_feature("hw.optional.arm.FEAT_DotProd")
#define HAS_I8MM has_feature("hw.optional.arm.FEAT_I8MM")
#elif defined(__linux__)
#include <sys/auxv.h>

/* HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack. */
#define HAS_DOTPROD (getauxval(AT_HWCAP) >> 20 & 1)
#define HAS_I8MM (getauxval(AT_HWCAP2) >> 13 & 1)
#else
#define HAS_DOTPROD 0
#define HAS_I8MM 0
#endif

static void offer_vector_isas(void) {
#if BUILDS_I8MM
    offer(&isa_neon_i8mm, HAS_DOTPROD && HAS_I8MM);
#endif
    offer(&isa_neon_dotprod, HAS_DOTPROD);
    offer(&isa_neon, 1);
}

#else
static void offer_vector_isas(void) {}
#endif

__attribute__((constructor)) static void detect(void) {
    offer_vector_isas();
    offer(&isa_portable, 1);
}

const char *lw_isa(int index) { return index >= 0 && index < count ? supported[index]->name : NULL; }

const isa_kernels *find_isa(const char *name) {
    const isa_kernels **isa = supported;
    while (*isa && strcmp((*isa)->name, name)) isa++;
    return *isa;
}
