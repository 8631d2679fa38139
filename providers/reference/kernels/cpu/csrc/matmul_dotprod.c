#include "isa.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#include "target.h"
BEGIN_ARM_TARGET("dotprod", "arch=armv8.2-a+dotprod")
#include "matmul_arm.h"
#include "matmul_superblocks.h"
END_TARGET

INTEGER_KERNELS(dotprod);
SUPERBLOCK_KERNEL(dotprod);
#endif
