/* A kernel's arguments: their bytes for the analysis, and a hash that changes only when an integer among them, or in a
 * structure among them, changes by more than about 4%. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "text.h"

enum { MAX_ARGUMENTS = 32, SHORT_BYTES = 8 };
enum { POOL_BYTES = 1024 }; /* the room that any device has for a kernel's arguments */

typedef struct {
    unsigned char bytes[SHORT_BYTES];
    uint16_t size;        /* of what is kept */
    uint16_t start, room; /* of a longer value in the pool; it loses its end if the pool is full */
    uint32_t magnitudes;  /* a hash of them */
    size_t buffer_bytes;  /* zero unless it is a known buffer */
} argument;

typedef struct {
    uint64_t hash; /* of the magnitudes */
    argument list[MAX_ARGUMENTS];
    uint16_t pooled;
    unsigned char pool[POOL_BYTES];
} arguments;

/* Sixteen steps to each doubling. */
static inline unsigned magnitude(uint64_t value) {
    int shift = value < 32 ? 0 : 59 - __builtin_clzll(value);
    return 16 * shift + (value >> shift);
}

/* Floats, negative numbers and pointers lie above the largest count, and rarely bound a loop. */
enum { LARGEST_COUNT = 0x30000000 };
static inline unsigned count_magnitude(uint64_t value) { return value < LARGEST_COUNT ? magnitude(value) : 0; }

void arguments_note_buffer(void *buffer, size_t bytes); /* an argument with this value will stand for its size */
void arguments_set(arguments *, unsigned index, size_t size, const void *value);
void arguments_print(const arguments *, text *message); /* as a JSON list */
