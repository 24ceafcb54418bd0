#include "records.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_mutex_t claiming = PTHREAD_MUTEX_INITIALIZER;

/* With the lock held. */
static record *blank_record(_Atomic(record *) *bucket, size_t size) {
    record *r = record_search(*bucket, NULL);
    if (r) {
        memset(r + 1, 0, size - sizeof *r);
        return r;
    }
    r = calloc(1, size);
    if (r) {
        r->next = *bucket;
        *bucket = r;
    }
    return r;
}

void *record_claim(records *table, void *object) {
    record *r = record_find(table, object);
    if (r || !object) return r;
    pthread_mutex_lock(&claiming);
    r = record_find(table, object);
    if (!r) {
        r = blank_record(record_bucket(table, object), table->size);
        if (r) r->object = object;
    }
    pthread_mutex_unlock(&claiming);
    return r;
}

void record_forget(void *r) {
    if (r) ((record *)r)->object = NULL;
}

void records_clear(records *table) {
    for (size_t i = 0; i < RECORD_BUCKETS; i++)
        for (record *r = table->buckets[i]; r; r = r->next) record_forget(r);
}

void records_after_fork(void) { pthread_mutex_init(&claiming, NULL); }
