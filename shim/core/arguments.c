#include "arguments.h"

#include "hash.h"

enum { BUFFERS = 4096 };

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

/* Returns the integer that the value may be, or zero. The two usual sizes are spelt out, which spares them a call. */
static uint64_t store(argument *a, size_t size, const void *value) {
    uint64_t number = 0;
    a->size = size <= ARGUMENT_BYTES ? size : 0;
    a->buffer_bytes = 0;
    if (size == 8) {
        memcpy(&number, value, 8);
        memcpy(a->bytes, value, 8);
        size_t place = place_of(number);
        if (number && buffers[place].buffer == number) {
            a->buffer_bytes = buffers[place].bytes;
            return 0;
        }
    } else if (size == 4) {
        memcpy(&number, value, 4);
        memcpy(a->bytes, value, 4);
    } else {
        memcpy(a->bytes, value, a->size);
    }
    return number;
}

void arguments_set(arguments *all, unsigned index, size_t size, const void *value) {
    if (index >= MAX_ARGUMENTS) return;
    argument *a = &all->list[index];
    uint64_t number = store(a, size, value);
    unsigned new_magnitude = count_magnitude(number);
    if (new_magnitude == a->magnitude) return;
    all->hash ^= mix(index, a->magnitude << 8) ^ mix(index, new_magnitude << 8);
    a->magnitude = new_magnitude;
}

static void print_argument(const argument *a, text *message) {
    if (a->buffer_bytes) {
        text_print(message, "%zu", a->buffer_bytes);
        return;
    }
    text_add_string(message, "\"");
    for (unsigned i = 0; i < a->size; i++) text_print(message, "%02x", a->bytes[i]);
    text_add_string(message, "\"");
}

void arguments_print(const arguments *all, text *message) {
    for (unsigned i = 0; i < MAX_ARGUMENTS; i++) {
        text_add_string(message, i ? "," : "[");
        print_argument(&all->list[i], message);
    }
    text_add_string(message, "]");
}
