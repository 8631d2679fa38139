#include "isa.h"

#if BUILDS_I8MM
#include <arm_neon.h>

#include "target.h"
BEGIN_ARM_TARGET("dotprod,i8mm", "arch=armv8.2-a+dotprod+i8mm")
#define HAS_I8MM
#include "matmul_arm.h"
END_TARGET

INTEGER_KERNELS(i8mm);
#endif
