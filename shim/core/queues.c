#include "queues.h"

#include <stdlib.h>

#include "clock.h"
#include "hash.h"
#include "link.h"
#include "slots.h"

/* Limits on the watches that are open at one time. An application can queue a million launches before the first ends.
 */
enum { MAX_UNTIMED_WATCHES = 4096, MAX_WATCHES = 16384 };
enum { UNTIMED_COST_NS = WATCH_EVERY_NS / 8 }; /* beyond the first limit, what a launch of unknown cost counts for */

static _Atomic uint64_t queues_started;

void queue_start(queue_state *queue, uint64_t device, queue_traits traits) {
    queue->device = device;
    queue->traits = traits;
    queue->random = now_ns();
    pthread_mutex_init(&queue->ordering, NULL);
    queue->id = ++queues_started;
}

/* Half to one and a half times the mean. With a fixed one, a periodic mix would always be sampled at the same kernel.
 */
static int64_t draw_threshold_ns(queue_state *queue) {
    queue->random = mix(queue->random, queue->id);
    return WATCH_EVERY_NS / 2 + (queue->random >> 16) % WATCH_EVERY_NS;
}

static bool is_due(queue_state *queue, unsigned slot, unsigned open_watches) {
    int64_t cost_ns = slot_cost_ns(slot);
    if (!cost_ns) cost_ns = open_watches < MAX_UNTIMED_WATCHES ? ALWAYS_WATCHED_NS : UNTIMED_COST_NS;
    queue->unwatched_ns += queue->traits.is_timed_exactly ? cost_ns : max_ns(cost_ns, LEAST_COST_NS);

    /* By the coarse clock, a gap that is longer than every threshold can seem a tick shorter than one of them. */
    int64_t now = coarse_now_ns();
    bool follows_gap = now - queue->launched_at_ns >= WATCH_EVERY_NS;
    queue->launched_at_ns = now;

    return cost_ns >= ALWAYS_WATCHED_NS || follows_gap || queue->unwatched_ns >= queue->threshold_ns ||
           now - queue->watched_at_ns >= queue->threshold_ns;
}

bool queue_wants_watch(queue_state *queue, unsigned slot) {
    unsigned open_watches = atomic_load_explicit(&watches_open, memory_order_relaxed);
    bool may_watch = open_watches < MAX_WATCHES;
    if (is_due(queue, slot, open_watches) && may_watch) return true;
    if (bag_add(&queue->unwatched, slot, 1)) return false;
    if (!link_is_behind) return may_watch;

    /* A report for each bagful would add to a backlog that the application must wait out at its exit. The bag is a
     * sample of the mix, so the launch passes for one of those in it. */
    queue->unwatched.entries[queue->overflows++ % MAX_BAG].count++;
    return false;
}

watch *queue_make_watch(queue_state *queue, unsigned slot, size_t tap_bytes) {
    size_t bag_bytes = queue->unwatched.size * sizeof(bag_entry);
    char *memory = malloc(tap_bytes + bag_bytes);
    if (!memory) return NULL;
    watch *w = (watch *)memory;
    *w = (watch){.slot = slot, .queue = queue->id, .in_order = queue->traits.in_order};
    w->bag = memcpy(memory + tap_bytes, queue->unwatched.entries, bag_bytes);
    w->bag_size = queue->unwatched.size;
    queue->unwatched.size = 0;
    queue->unwatched_ns = 0;
    queue->watched_at_ns = coarse_now_ns();
    queue->threshold_ns = draw_threshold_ns(queue);
    return w;
}

void queue_take_back(queue_state *queue, unsigned slot, const watch *w) {
    if (!w) {
        bag_remove_one(&queue->unwatched, slot);
        return;
    }
    for (unsigned i = 0; i < w->bag_size; i++) bag_add(&queue->unwatched, w->bag[i].slot, w->bag[i].count);
    queue->threshold_ns = 0; /* the next launch is watched in its place */
}
