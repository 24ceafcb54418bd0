#include "shim.h"

static pthread_mutex_t claiming = PTHREAD_MUTEX_INITIALIZER;

static _Atomic(record *) *bucket(records *table, handle object) {
    return &table->buckets[mix(0, (uintptr_t)object) % (sizeof table->buckets / sizeof *table->buckets)];
}

static record *search(record *r, handle object) {
    while (r && atomic_load_explicit(&r->object, memory_order_acquire) != object) r = r->next;
    return r;
}

void *record_find(records *table, handle object) { return object ? search(*bucket(table, object), object) : NULL; }

void *record_claim(records *table, handle object) {
    record *r = record_find(table, object);
    if (r || !object) return r;
    _Atomic(record *) *head = bucket(table, object);
    pthread_mutex_lock(&claiming);
    if (!(r = search(*head, object))) {
        if ((r = search(*head, NULL)))
            memset(r + 1, 0, table->size - sizeof *r);
        else if ((r = calloc(1, table->size))) {
            r->next = *head;
            *head = r;
        }
        if (r) r->object = object;
    }
    pthread_mutex_unlock(&claiming);
    return r;
}

void record_forget(void *r) {
    if (r) ((record *)r)->object = NULL;
}

void records_clear(records *table) {
    for (size_t i = 0; i < sizeof table->buckets / sizeof *table->buckets; i++)
        for (record *r = table->buckets[i]; r; r = r->next) record_forget(r);
}

void records_after_fork(void) { pthread_mutex_init(&claiming, NULL); }
