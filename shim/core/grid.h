/* When the watcher looks at ungated launches, and the time that it gives to what it then sees.
 *
 * It looks at multiples of POLL_NS of the monotonic clock, whatever the application does. Anything that happens is then
 * equally likely anywhere between two looks, so the middle is right on average. Looking at a moment that a launch has
 * chosen, or moving a stamp up to the launch's queueing, would spoil that. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t due_ns;      /* the point of the next look, or NEVER */
    int64_t looked_ns;   /* the last look */
    int64_t skipped_ns;  /* the last look that was slept through, before a new launch cut the sleep short */
    int64_t lateness_ns; /* how long after its point a look usually comes */
    bool is_resting;     /* whether points are being left out */
    bool is_timed;       /* whether the next look's point was still ahead when it was chosen */
} grid;

/* After a look: the next is about `pause_ns` away, or NEVER. */
void grid_plan(grid *, int64_t now, int64_t pause_ns);

/* For a launch that could start at once: ends a rest at the first point after its queueing. */
void grid_resume(grid *, int64_t now, int64_t queued_ns);

/* For something that a look at `now` is the first to see, of a launch that was queued at `queued_ns`. */
int64_t grid_stamp_ns(const grid *, int64_t now, int64_t queued_ns);

void grid_note_look(grid *, int64_t now);
