// Each work-item takes an MT19937 generator of its own through one block. Word k of all generators lies together.

#define WORDS 624
#define MIDDLE 397

kernel void mersenne_twister(global uint *numbers, global uint *states, int generators) {
    int generator = get_global_id(0);
    if (generator >= generators) return;
    global uint *state = states + generator;
    uint word = state[0];
    for (int k = 0; k < WORDS; k++) {
        uint next = state[(k + 1) % WORDS * generators], joined = (word & 0x80000000u) | (next & 0x7fffffffu);
        uint y = state[(k + MIDDLE) % WORDS * generators] ^ (joined >> 1) ^ (joined & 1 ? 0x9908b0dfu : 0);
        state[k * generators] = y;
        word = next;
        y ^= y >> 11;
        y ^= (y << 7) & 0x9d2c5680u;
        y ^= (y << 15) & 0xefc60000u;
        numbers[k * generators + generator] = y ^ (y >> 18);
    }
}
