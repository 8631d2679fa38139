#include "isa.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "target.h"
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")

#define LANES 16
#define TILE_TOKENS 8
#define X86(name) _mm512_##name
#include "matmul_x86.h"
#include "matmul_superblocks.h"
END_TARGET

INTEGER_KERNELS(avx512);
SUPERBLOCK_KERNEL(avx512);
#endif
