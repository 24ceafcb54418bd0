/* Tells the governor about the code that a CUDA program loads. Call these only after the driver has accepted it.
 * Each returns the program's id, which is never zero and is the same in every run. */
#pragma once
#include <stdint.h>

uint64_t image_announce(const void *image);     /* PTX text, a cubin, a fat binary, or the runtime's wrapper of one */
uint64_t image_announce_file(const char *path); /* a file that holds one of the first three */
