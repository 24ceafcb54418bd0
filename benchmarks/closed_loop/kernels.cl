/* Kernels that last as long as their application's curve says for the simulated GPU's clocks at each moment.
 * They time themselves by the CPU's cycle counter, so they run on PoCL alone. board.py mirrors the layout. */
enum { QUEUES = 4, PAIRS = 1024, APPS = 64 };

typedef struct {
    double app, stock_cycles;
    double start, end;         /* in cycles */
    double alone, watt_cycles; /* what it would have taken with the GPU to itself, had no thread ever been late */
} launch;

typedef struct {
    double side_by_side, pair_count;
    double running[QUEUES]; /* an application's number plus one, or zero */
    double next[QUEUES];    /* each queue's place in `launches` */
    double pairs[PAIRS][2];
    double curves[APPS][PAIRS][2]; /* time against stock, and watts */
    launch launches[];
} board;

int nearest_pair(global volatile board *b, uint core_mhz, uint mem_mhz) {
    int nearest = 0;
    double least = INFINITY;
    for (int i = 0; i < b->pair_count; i++) {
        double distance = fabs(b->pairs[i][0] - core_mhz) + 100 * fabs(b->pairs[i][1] - mem_mhz);
        if (distance < least) least = distance, nearest = i;
    }
    return nearest;
}

/* By how much the other queues' kernels slow this one. */
int crowding(global volatile board *b) {
    int running = 0;
    for (int i = 0; i < QUEUES; i++) running += b->running[i] != 0;
    return b->side_by_side != 0 ? 1 : running;
}

void follow(global volatile uint *gpu, global volatile board *b, int queue) {
    global volatile launch *l = &b->launches[(int)b->next[queue]];
    ulong last = __builtin_readcyclecounter();
    uint core_mhz = 0, mem_mhz = 0;
    int app = l->app, pair = 0;
    l->start = last;
    b->running[queue] = app + 1;
    for (double left = 1; left > 0;) {
        if (gpu[0] != core_mhz || gpu[1] != mem_mhz) pair = nearest_pair(b, core_mhz = gpu[0], mem_mhz = gpu[1]);
        ulong now = __builtin_readcyclecounter();
        double cycles = l->stock_cycles * b->curves[app][pair][0];
        double done = fmin(left, (now - last) / cycles / crowding(b));
        l->alone += done * cycles;
        l->watt_cycles += done * cycles * b->curves[app][pair][1];
        left -= done;
        last = now;
    }
    l->end = last;
    b->running[queue] = 0;
    b->next[queue] += 1;
}

/* plan.py adds one for each of a program's kernels. `size` only lets the shim tell their launches apart. */
#define KERNEL(name) \
    kernel void name(global volatile uint *gpu, global volatile board *b, int queue, int size) { \
        follow(gpu, b, queue); \
    }

kernel void cycles(global ulong *now) { *now = __builtin_readcyclecounter(); }
