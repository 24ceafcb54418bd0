/* What a tap knows of the driver's objects, by their handles. A record is reused but never freed, so finding one needs
 * no lock. */
#pragma once
#include <stdatomic.h>
#include <stddef.h>

#include "hash.h"

enum { RECORD_BUCKETS = 2048 };

/* Each kind of record begins with this. */
typedef struct record {
    _Atomic(void *) object; /* NULL in a record that is free */
    struct record *next;
} record;

typedef struct {
    size_t size; /* of one record */
    _Atomic(record *) buckets[RECORD_BUCKETS];
} records;

static inline _Atomic(record *) *record_bucket(records *table, void *object) {
    return &table->buckets[mix(0, (uintptr_t)object) % RECORD_BUCKETS];
}

static inline record *record_search(record *r, void *object) {
    while (r && atomic_load_explicit(&r->object, memory_order_acquire) != object) r = r->next;
    return r;
}

static inline void *record_find(records *table, void *object) {
    return object ? record_search(*record_bucket(table, object), object) : NULL;
}

void *record_claim(records *, void *object); /* the one there is, or a zeroed one; NULL without memory */
void record_forget(void *);
void records_clear(records *);
void records_after_fork(void);
