// The loop counts are in device memory, where the governor cannot see them. Each kernel has a twin, named probe_…, with
// which the program calibrates and finds the truth without adding to the figures of the one under test.

#define SPIN(name)                                                                                    \
    kernel void name(global const uint *count, global const float *in, global float *out, uint mask) { \
        float x = in[get_global_id(0) & mask];                                                        \
        for (uint i = 0, steps = *count; i < steps; i++) x = x * x * 0.5f + 0.25f;                    \
        out[get_global_id(0)] = x;                                                                    \
    }

#define STREAM(name)                                                                                  \
    kernel void name(global const uint *count, global const float *in, global float *out, uint mask) { \
        uint place = get_global_id(0), stride = get_global_size(0);                                   \
        float sum = 0;                                                                                \
        for (uint i = 0, steps = *count; i < steps; i++) sum += in[(place + i * stride) & mask];      \
        out[place] = sum;                                                                             \
    }

SPIN(spin)
SPIN(probe_spin)
STREAM(stream)
STREAM(probe_stream)
