// kernels.spv is this file, by clang 15 (-target spir64 -O2 -emit-llvm) and llvm-spirv.

__attribute__((noinline)) float wave(float x) { return native_sin(x) / x; }

kernel void waves(global float *a, constant float *c) { a[0] = wave(a[1]) - wave(c[0]); }

kernel void mixed(global int4 *a, local float *l, global double *d, volatile global int *n) {
    a[0] = rotate(a[1] * a[2], a[3]) % a[4];
    vstore4(vload4(1, l) * dot(vload2(0, l), vload2(1, l)), 2, l);
    d[0] = fma(d[1], d[2], exp(d[3]));
    atomic_inc(n);
}
