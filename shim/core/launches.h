/* The hot path. A tap brackets each launch with launch_begin and launch_end. In between it passes the launch to the
 * driver, and if the launch has been given a watch, it fills in its own part and calls watcher_add. */
#pragma once

#include "link.h"
#include "queues.h"
#include "slots.h"

typedef struct {
    /* From the tap. Where `shape.kernel` is zero, the launch runs unseen. */
    launch_shape shape;
    queue_state *queue;
    size_t watch_bytes; /* the size of the tap's own struct, which begins with a `watch` */

    /* From launch_begin. */
    int slot;
    watch *watch;    /* or NULL */
    bool wants_gate; /* whether a watched launch is to wait until `open_gate` is called */
} launch;

/* False if the launch must fail, under CLFREQ_STRICT=1. It is then over, with no launch_end. */
bool launch_begin(launch *);

/* For a tap that cannot follow this launch after all. It goes into the bag, and the next one is watched. */
void launch_drop_watch(launch *);

void launch_take_back(launch *);
static inline void launch_end(launch *l, bool is_enqueued) {
    if (!is_enqueued && l->slot != NO_SLOT) launch_take_back(l);
}

bool launches_were_refused(void);
void launches_forget(void); /* for a new governor, which knows no slot */
void launches_after_fork(void);
