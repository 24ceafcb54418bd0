#include "grid.h"

#include "clock.h"
#include "wire.h"

enum { LATENESS_LOOKS = 16 };           /* that the usual lateness is a running mean of */
enum { MAX_LATENESS_NS = POLL_NS / 2 }; /* a look that is later was held up by other work, which is not usual */

static int64_t point_after(int64_t moment_ns, int64_t step_ns) { return (moment_ns / step_ns + 1) * step_ns; }

void grid_plan(grid *g, int64_t now, int64_t pause_ns) {
    int64_t points = max_ns(1, pause_ns / POLL_NS);
    g->due_ns = pause_ns == NEVER ? NEVER : point_after(now, points * POLL_NS);
    g->is_resting = points > 1;
    g->is_timed = true;
}

/* The launch is timed as if the watcher had never rested. So the point depends on when it was queued and not on how
 * long the watcher took to wake, and the look before it is as late as real ones are. */
void grid_resume(grid *g, int64_t now, int64_t queued_ns) {
    if (!g->is_resting) return;
    int64_t point_ns = point_after(max_ns(queued_ns - g->lateness_ns, g->looked_ns), POLL_NS);
    g->due_ns = min_ns(g->due_ns, point_ns);
    g->skipped_ns = g->due_ns - POLL_NS + g->lateness_ns;
    g->is_resting = false;
    g->is_timed = g->due_ns > now;
}

/* An older launch may have changed at any time during the rest. */
int64_t grid_stamp_ns(const grid *g, int64_t now, int64_t queued_ns) {
    bool is_after_rest = g->skipped_ns > g->looked_ns && queued_ns >= g->skipped_ns;
    int64_t previous_ns = is_after_rest ? g->skipped_ns : g->looked_ns;
    return previous_ns + (now - previous_ns) / 2;
}

void grid_note_look(grid *g, int64_t now) {
    g->looked_ns = now;
    if (!g->is_timed || now < g->due_ns) return;
    int64_t late_ns = min_ns(now - g->due_ns, MAX_LATENESS_NS);
    g->lateness_ns += (late_ns - g->lateness_ns) / LATENESS_LOOKS;
}
