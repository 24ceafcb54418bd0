/* A slot is one kernel on one device, under one set of settings, with sizes and integer arguments that agree within 4%.
 * The governor is told of each once, and after that knows it by its number. */
#pragma once
#include <stdatomic.h>

#include "arguments.h"
#include "settings.h"
#include "text.h"
#include "wire.h"

enum { NO_SLOT = -1 };

/* What decides a launch's slot. */
typedef struct launch_shape {
    uint64_t kernel; /* a hash of its program and name, which is never zero */
    uint64_t arguments_hash;
    unsigned dimensions;
    const size_t *global_size, *local_size;                       /* in work-items; the second may be NULL */
    void (*describe)(const struct launch_shape *, text *message); /* of a new slot, by calling slot_describe */
} launch_shape;

/* The program is as the governor knows it. The arguments may be NULL. */
void slot_describe(text *message, const char *api, uint64_t program, const char *name, const arguments *);

/* One thread at a time, for these two. NO_SLOT once all are taken. */
int slots_find(const launch_shape *, uint64_t device, const settings *, bool *is_new);
void slots_forget(void);

/* A rough duration, which is zero until one launch has been watched. */
extern _Atomic uint32_t slot_costs_ns[MAX_SLOTS];
static inline int64_t slot_cost_ns(unsigned slot) {
    return atomic_load_explicit(&slot_costs_ns[slot], memory_order_relaxed);
}
void slot_note_duration(unsigned slot, int64_t took_ns);
