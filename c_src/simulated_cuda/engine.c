/* The queues behind the streams. Nothing runs in them: whoever looks works out how far they have got since the last
 * look, at the clocks of the moment. Kernels that run at once share the GPU equally. */
#include "driver.h"

enum { MAX_QUEUED_KERNELS = 1024 };
static const double BLOCK_S = 1e-6;
static const double SHORTEST_SLEEP_S = 1e-4, LONGEST_SLEEP_S = 2e-3;

typedef struct command {
    enum { RUN, REACH, AWAIT } action;
    mark *mark;
    curve *curve;
    CUdeviceptr counter;
    double left_s; /* at stock */
    struct command *next;
} command;

struct queue {
    CUcontext context;
    command *first, *last;
    unsigned kernel_count;
    bool is_abandoned;
    queue *next_busy;
};

static double next_end_s; /* of any kernel */

queue *new_queue(CUcontext context) {
    queue *made = zeroed(sizeof *made);
    made->context = context;
    return made;
}

bool is_idle(queue *queue) { return !queue->first; }

void abandon_queue(queue *queue) {
    queue->is_abandoned = true;
    if (is_idle(queue)) free(queue);
}

void drop_mark(mark *mark) {
    if (mark && !--mark->holders) free(mark);
}

static void append(queue *queue, command what) {
    command *added = zeroed(sizeof *added);
    *added = what;
    if (is_idle(queue)) {
        device *device = &devices[queue->context->device];
        queue->next_busy = device->busy_queues;
        device->busy_queues = queue;
        queue->first = added;
    } else {
        queue->last->next = added;
    }
    queue->last = added;
}

void queue_kernel(queue *queue, const launch *launch) {
    double blocks = (double)launch->grid[0] * launch->grid[1] * launch->grid[2];
    append(queue,
           (command){RUN, .curve = launch->entry->curve, .counter = launch->counter, .left_s = blocks * BLOCK_S});
    queue->kernel_count++;
    note_new_work();
}

mark *queue_mark(queue *queue) {
    mark *made = zeroed(sizeof *made);
    made->holders = 2;
    append(queue, (command){REACH, .mark = made});
    return made;
}

void queue_wait(queue *queue, mark *mark) {
    mark->holders++;
    append(queue, (command){AWAIT, .mark = mark});
}

static void have_effect(const command *kernel, CUcontext context) {
    if (!kernel->counter || context->fault) return;
    uint32_t *word = host_address(context, kernel->counter, sizeof *word);
    if (word)
        ++*word;
    else
        context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
}

/* Takes the first command off the queue, if nothing is left of it. */
static bool retire(queue *queue, double time_s) {
    command *first = queue->first;
    if (!first) return false;
    if (first->action == AWAIT && !first->mark->reached_s) return false;
    if (first->action == RUN && first->left_s > 0 && !queue->context->fault) return false;
    if (first->action == RUN) have_effect(first, queue->context), queue->kernel_count--;
    if (first->action == REACH) first->mark->reached_s = time_s;
    queue->first = first->next;
    drop_mark(first->mark);
    free(first);
    return true;
}

static void retire_all(device *device) {
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (queue **link = &device->busy_queues, *q; (q = *link);) {
            while (retire(q, device->advanced_to_s)) has_moved = true;
            if (!is_idle(q)) {
                link = &q->next_busy;
                continue;
            }
            *link = q->next_busy;
            if (q->is_abandoned) free(q);
        }
    }
}

/* Other processes add to it too. */
static void add_atomically(double *total, double more) {
    double seen = *total, sum;
    do sum = seen + more;
    while (!__atomic_compare_exchange(total, &seen, &sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

#define EACH_RUNNING(q, device) \
    for (queue *q = (device)->busy_queues; q; q = q->next_busy) \
        if (q->first->action == RUN)

/* Runs until a kernel ends, or until `until_s`. Returns whether one ended. */
static bool run_step(device *device, double until_s) {
    unsigned running = 0;
    EACH_RUNNING(q, device) running++;
    double share = running ? 1.0 / running / (1 + device->neighbours) : 0, end_s = until_s + LONGEST_SLEEP_S;
    queue *soonest = NULL;
    EACH_RUNNING(q, device) {
        double own_end_s =
            device->advanced_to_s + q->first->left_s * curve_at(q->first->curve, device->gpu).time / share;
        if (own_end_s < end_s) end_s = own_end_s, soonest = q;
    }
    bool has_ended = end_s <= until_s;
    double reached_s = has_ended ? end_s : until_s, own_s = share * (reached_s - device->advanced_to_s);
    device->watts = 0;
    EACH_RUNNING(q, device) {
        curve_point point = curve_at(q->first->curve, device->gpu);
        double above_idle_w = point.watts - built_in_w(device->gpu, false);
        q->first->left_s -= own_s / point.time;
        device->watts += share * above_idle_w;
        device->busy_s += own_s, device->memory_s += own_s * point.memory, device->energy_j += own_s * above_idle_w;
        add_atomically(&device->gpu->busy_s, own_s);
        add_atomically(&device->gpu->busy_j, own_s * point.watts);
    }
    device->advanced_to_s = reached_s;
    if (has_ended)
        soonest->first->left_s = 0;
    else if (end_s < next_end_s)
        next_end_s = end_s;
    return has_ended;
}

void run_devices(void) {
    double until_s = now_s();
    next_end_s = until_s + LONGEST_SLEEP_S;
    for (device *d = devices; d < devices + device_count; d++) {
        do retire_all(d);
        while (run_step(d, until_s));
    }
}

static void sleep_until_a_kernel_ends(void) {
    double left_s = next_end_s - now_s();
    sleep_unlocked(left_s > SHORTEST_SLEEP_S ? left_s : SHORTEST_SLEEP_S);
}

void wait_for_room(queue *queue) {
    while (queue->kernel_count >= MAX_QUEUED_KERNELS) sleep_until_a_kernel_ends();
}

void wait_for_mark(mark *mark) {
    mark->holders++;
    run_devices();
    while (!mark->reached_s) sleep_until_a_kernel_ends();
    drop_mark(mark);
}

void wait_for_context(CUcontext context) {
    queue *behind_all = new_queue(context);
    for (queue *q = devices[context->device].busy_queues; q; q = q->next_busy) {
        if (q->context != context) continue;
        mark *end = queue_mark(q);
        queue_wait(behind_all, end);
        drop_mark(end);
    }
    mark *end = queue_mark(behind_all);
    abandon_queue(behind_all);
    wait_for_mark(end);
    drop_mark(end);
}
