/* Which of a queue's launches are watched: every long one, and a sample of the rest. The others go into a bag, which
 * the next watched launch carries to the governor. */
#pragma once
#include <pthread.h>
#include <stdint.h>

#include "watcher.h"

typedef struct {
    bool in_order, can_be_watched, can_be_gated;
    bool is_timed_exactly; /* by the driver, so that the cost of even the shortest launch is known */
} queue_traits;

typedef struct {
    _Atomic uint64_t id; /* zero until queue_start; never reused in the process */
    uint64_t device;     /* as the governor knows it */
    queue_traits traits;
    pthread_mutex_t ordering; /* held from a watched launch's enqueue to its watcher_add, which must keep that order */

    /* Since the last watched launch. */
    bag unwatched;
    int64_t unwatched_ns;
    int64_t threshold_ns;                  /* of work or of time, at which the next one is due */
    int64_t watched_at_ns, launched_at_ns; /* by the coarse clock */
    uint64_t random;
    unsigned overflows;
} queue_state;

/* For a zeroed state, once. Other threads may use it as soon as it has an id. */
void queue_start(queue_state *, uint64_t device, queue_traits);

/* One thread at a time, for the rest. */
bool queue_wants_watch(queue_state *, unsigned slot);                    /* if not, the launch has gone into the bag */
watch *queue_make_watch(queue_state *, unsigned slot, size_t tap_bytes); /* it takes the bag; NULL without memory */
void queue_take_back(queue_state *, unsigned slot, const watch *); /* a launch, watched or not, that did not happen */
