#include "isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "target.h"
BEGIN_TARGET("avx2,fma,f16c")

#define LANES 8
#define TILE_TOKENS 6
#define X86(name) _mm256_##name
#include "matmul_x86.h"
#include "matmul_superblocks.h"
END_TARGET

INTEGER_KERNELS(avx2);
SUPERBLOCK_KERNEL(avx2);
#endif
