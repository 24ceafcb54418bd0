/* A slot is one kernel on one device, under one set of settings, with sizes and integer arguments that agree within 4%.
 * The governor is told of each once, and after that knows it by its number. */
#pragma once
#include <stdatomic.h>

#include "arguments.h"
#include "settings.h"
#include "wire.h"

enum { NO_SLOT = -1, NAME_BYTES = 1024 };

typedef struct {
    _Atomic uint64_t identity; /* a hash of its program and name; zero until its first launch */
    _Atomic uint64_t program;  /* as the governor knows it */
    arguments arguments;
} kernel_state;

/* What decides a launch's slot. */
typedef struct launch_shape {
    const kernel_state *kernel;
    unsigned dimensions;
    const size_t *global_size, *local_size; /* in work-items; the second may be NULL */
    void (*get_name)(const struct launch_shape *, char name[static NAME_BYTES]); /* called for a new slot alone */
} launch_shape;

/* One thread at a time, for these two. NO_SLOT once all are taken. */
int slots_find(const launch_shape *, uint64_t device, const settings *, bool *is_new);
void slots_forget(void);

/* A rough duration, which is zero until one launch has been watched. */
extern _Atomic uint32_t slot_costs_ns[MAX_SLOTS];
static inline int64_t slot_cost_ns(unsigned slot) {
    return atomic_load_explicit(&slot_costs_ns[slot], memory_order_relaxed);
}
void slot_note_duration(unsigned slot, int64_t took_ns);
