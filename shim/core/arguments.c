#include "arguments.h"

#include <stdbool.h>

#include "hash.h"

enum { BUFFERS = 4096, LARGEST_HALF = 1 << 24 };

/* A later buffer may push out an earlier one, whose size is then unknown. */
static struct {
    _Atomic uintptr_t buffer;
    _Atomic size_t bytes;
} buffers[BUFFERS];

static size_t place_of(uintptr_t buffer) { return mix(0, buffer) % BUFFERS; }

void arguments_note_buffer(void *buffer, size_t bytes) {
    size_t place = place_of((uintptr_t)buffer);
    buffers[place].bytes = bytes;
    buffers[place].buffer = (uintptr_t)buffer;
}

/* Eight bytes are one integer, or may be two. A half must be small to count, as one of a double or a pointer seldom is.
 */
static inline uint32_t magnitudes_of(uint64_t word) {
    if (word < LARGEST_COUNT) return magnitude(word);
    uint32_t low = word, high = word >> 32;
    return (low < LARGEST_HALF ? magnitude(low) : 0) | (high < LARGEST_HALF ? magnitude(high) : 0) << 16;
}

/* A structure or a vector. Setting the same bytes again costs one comparison. Returns its magnitudes. */
static uint32_t store_long(arguments *all, argument *a, size_t size, const void *value) {
    if (!a->room) {
        size_t left = POOL_BYTES - all->pooled;
        a->start = all->pooled;
        a->room = size < left ? size : left;
        all->pooled += a->room;
    }
    unsigned char *kept = all->pool + a->start;
    if (size > a->room) size = a->room;
    if (size == a->size && !memcmp(kept, value, size)) return a->magnitudes;
    memcpy(kept, value, a->size = size);
    uint64_t hash = 0;
    for (size_t at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (size - at >= 8)
            memcpy(&word, kept + at, 8);
        else
            memcpy(&word, kept + at, size - at);
        hash = mix(hash, magnitudes_of(word));
    }
    return hash;
}

static inline void note_magnitudes(arguments *all, unsigned index, uint32_t magnitudes) {
    argument *a = &all->list[index];
    if (magnitudes == a->magnitudes) return;
    all->hash ^= mix(index, (uint64_t)a->magnitudes << 8) ^ mix(index, (uint64_t)magnitudes << 8);
    a->magnitudes = magnitudes;
}

__attribute__((noinline)) static void set_unusual(arguments *all, unsigned index, size_t size, const void *value) {
    argument *a = &all->list[index];
    if (size > SHORT_BYTES) {
        note_magnitudes(all, index, store_long(all, a, size, value));
        return;
    }
    uint64_t number = 0;
    memcpy(&number, value, size);
    memcpy(a->bytes, value, a->size = size);
    note_magnitudes(all, index, magnitudes_of(number));
}

/* The two usual sizes are spelt out, which spares them a call. */
void arguments_set(arguments *all, unsigned index, size_t size, const void *value) {
    if (index >= MAX_ARGUMENTS) return;
    argument *a = &all->list[index];
    a->buffer_bytes = 0;
    if (size == 8) {
        uint64_t number;
        memcpy(&number, value, 8);
        size_t place = place_of(number);
        if (number && buffers[place].buffer == number) {
            a->buffer_bytes = buffers[place].bytes;
            note_magnitudes(all, index, 0);
            return;
        }
        memcpy(a->bytes, &number, 8);
        a->size = 8;
        note_magnitudes(all, index, magnitudes_of(number));
    } else if (size == 4) {
        uint32_t number;
        memcpy(&number, value, 4);
        memcpy(a->bytes, &number, 4);
        a->size = 4;
        note_magnitudes(all, index, count_magnitude(number));
    } else {
        set_unusual(all, index, size, value);
    }
}

static void print_argument(const arguments *all, const argument *a, text *message) {
    if (a->buffer_bytes) {
        text_print(message, "%zu", a->buffer_bytes);
        return;
    }
    bool is_pooled = a->size > SHORT_BYTES || (a->room && a->size == a->room);
    const unsigned char *bytes = is_pooled ? all->pool + a->start : a->bytes;
    text_add_string(message, "\"");
    for (unsigned i = 0; i < a->size; i++) {
        static const char digits[] = "0123456789abcdef";
        text_add(message, (char[]){digits[bytes[i] >> 4], digits[bytes[i] & 15]}, 2);
    }
    text_add_string(message, "\"");
}

void arguments_print(const arguments *all, text *message) {
    for (unsigned i = 0; i < MAX_ARGUMENTS; i++) {
        text_add_string(message, i ? "," : "[");
        print_argument(all, &all->list[i], message);
    }
    text_add_string(message, "]");
}
