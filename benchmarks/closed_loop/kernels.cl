/* Kernels that last as long, and draw as much, as a table says for the simulated GPU's clock at each moment.
 * They time themselves by the CPU's cycle counter, so they run on PoCL alone. */
enum { CLOCKS = 4096 };

/* `table` has the cycles that a launch takes at each MHz, then the watts. `totals` gathers watts times cycles. */
void follow(global volatile uint *gpu, int draw_word, global const double *table, global double *totals) {
    ulong last = __builtin_readcyclecounter();
    for (double left = 1; left > 0;) {
        uint mhz = gpu[0];
        ulong now = __builtin_readcyclecounter();
        double done = fmin(left, (now - last) / table[mhz]);
        *(global volatile double *)(gpu + draw_word) = table[CLOCKS + mhz];
        totals[0] += done * table[mhz] * table[CLOCKS + mhz];
        totals[1] += done * table[mhz];
        left -= done;
        last = now;
    }
}

kernel void first(global volatile uint *gpu, int draw_word, global const double *tables, global double *totals) {
    follow(gpu, draw_word, tables, totals);
}

kernel void second(global volatile uint *gpu, int draw_word, global const double *tables, global double *totals) {
    follow(gpu, draw_word, tables + 2 * CLOCKS, totals);
}

kernel void cycles(global ulong *now) { *now = __builtin_readcyclecounter(); }
