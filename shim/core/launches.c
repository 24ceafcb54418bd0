#include "launches.h"

#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the slots and of every queue's state */
static _Atomic bool has_refused;

/* These two with the lock held, which spares the count a locked instruction of its own. */
static void count(unsigned slot, int change) {
    uint64_t before = atomic_load_explicit(&launch_counts[slot], memory_order_relaxed);
    atomic_store_explicit(&launch_counts[slot], before + change, memory_order_relaxed);
}

static watch *watch_if_due(const launch *l) {
    if (l->slot == NO_SLOT || !l->queue->traits.can_be_watched) return NULL;
    if (!l->wants_gate && !queue_wants_watch(l->queue, l->slot)) return NULL;
    return queue_make_watch(l->queue, l->slot, l->watch_bytes);
}

bool launch_begin(launch *l) {
    const settings *chosen = current_settings;
    bool is_new_slot = false;
    l->slot = NO_SLOT;
    l->watch = NULL;
    l->wants_gate = false;
    if (l->shape.kernel) {
        l->wants_gate = chosen->gated && l->queue->traits.can_be_gated;
        pthread_mutex_lock(&lock);
        l->slot = slots_find(&l->shape, l->queue->device, chosen, &is_new_slot);
        if (l->slot != NO_SLOT) count(l->slot, 1);
        l->watch = watch_if_due(l);
        pthread_mutex_unlock(&lock);
    }
    if (l->watch) watcher_release_spent();
    if (!chosen->strict) return true;
    if (is_new_slot) link_ask(OP_ANALYSED);
    if (!link_has_failed) return true;
    has_refused = true;
    launch_end(l, false);
    return false;
}

void launch_drop_watch(launch *l) {
    pthread_mutex_lock(&lock);
    queue_take_back(l->queue, l->slot, l->watch);
    bag_add(&l->queue->unwatched, l->slot, 1);
    pthread_mutex_unlock(&lock);
    free(l->watch);
    l->watch = NULL;
}

void launch_take_back(launch *l) {
    pthread_mutex_lock(&lock);
    count(l->slot, -1);
    queue_take_back(l->queue, l->slot, l->watch);
    pthread_mutex_unlock(&lock);
    free(l->watch);
}

bool launches_were_refused(void) { return has_refused; }

void launches_forget(void) {
    pthread_mutex_lock(&lock);
    slots_forget();
    pthread_mutex_unlock(&lock);
}

void launches_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    has_refused = false;
}
