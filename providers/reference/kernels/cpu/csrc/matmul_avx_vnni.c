#include "isa.h"

#if BUILDS_AVX_VNNI
#include <immintrin.h>

#include "target.h"
BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#define LANES 8
#define TILE_TOKENS 6
#define X86(name) _mm256_##name
#define VNNI_PREFIX "%{vex%} "
#include "matmul_x86.h"
#include "matmul_superblocks.h"
END_TARGET

INTEGER_KERNELS(avx_vnni);
SUPERBLOCK_KERNEL(avx_vnni);
#endif
