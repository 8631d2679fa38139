/* Runs one program from a memory image, so that tests can drive kernels built for another processor. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels.h"

/* Arguments: the image, its address, the addresses of the batch and the ops, their count, ISA, threads. */
int main(int count, char **arguments) {
    int image = open(arguments[1], O_RDWR);
    void *base = (void *)atoll(arguments[2]);
    if (mmap(base, lseek(image, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, image, 0) != base) return 9;
    return lw_run(arguments[6], atoi(arguments[7]), (lw_op *)atoll(arguments[4]), atoll(arguments[5]),
                  (lw_batch *)atoll(arguments[3]));
}
