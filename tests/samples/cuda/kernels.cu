// The source of the images in this folder, which nvcc 13.5 made:
//   nvcc -arch=compute_80 -ptx -lineinfo kernels.cu -o kernels.ptx     (then the paths in its .file lines cut short)
//   ptxas -arch=sm_80 -lineinfo kernels.ptx -o lineinfo.cubin
//   nvcc -arch=sm_80 -cubin kernels.cu -o bare.cubin
//   nvcc -arch=sm_80 -fatbin --compress-mode=M kernels.cu -o P.fatbin  (M, P: none, plain; speed, lz4; size, zstd)
#include <cuda_bf16.h>
#include <cuda_pipeline.h>
#include <mma.h>

namespace demo {
__device__ __noinline__ double root(double x) { return __dsqrt_rn(x); }

template <typename T, int N>
__global__ void scale(T *a, T by) {
    a[threadIdx.x] *= by;
}
template __global__ void scale<float, 4>(float *, float);

__global__ void roots(double *a) { a[threadIdx.x] = root(a[threadIdx.x]); }
}  // namespace demo

extern "C" __global__ void pairs(__nv_bfloat162 *a) { *a = __hfma2(a[1], a[2], a[3]); }

extern "C" __global__ void staged(const float4 *from, float4 *to) {
    __shared__ float4 tile[32];
    __pipeline_memcpy_async(tile + threadIdx.x, from + threadIdx.x, sizeof(float4));
    __pipeline_commit();
    __pipeline_wait_prior(0);
    to[threadIdx.x] = tile[31 - threadIdx.x];
}

extern "C" __global__ void tiles(const half *a, float *c) {
    using namespace nvcuda::wmma;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0);
    load_matrix_sync(left, a, 16);
    load_matrix_sync(right, a + 256, 16);
    mma_sync(sum, left, right, sum);
    store_matrix_sync(c, sum, 16, mem_row_major);
}
