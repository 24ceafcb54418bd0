// native PROGRAM: takes orders and answers as frameworks.py does. It is linked to the static runtime.
//
//   streams   a kernel that memory bounds and one that arithmetic bounds, each on a stream of its own
//   launches  kernels that do next to nothing, as fast as the host can launch them
//   paced     150,000 of those a second, of 100 sizes
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

constexpr int LARGE = 1 << 26, SMALL = 1 << 18, BLOCK = 256;
constexpr double PACED_PER_S = 150000;

__global__ void blend(float *x, const float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    x[i] = 0.5f * x[i] + y[i] + 1;
}

__global__ void iterate(float *x, int rounds) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = 0.25f + x[i] / 2;
    for (int round = 0; round < rounds; round++) value = 3.9f * value * (1 - value);
    x[i] = value;
}

__global__ void tally(float *x, int size) {
    if (!threadIdx.x) x[0] += size;
}

static double now_s() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static void check(cudaError_t status) {
    if (!status) return;
    fprintf(stderr, "%s\n", cudaGetErrorString(status));
    exit(1);
}

static float *zeros(size_t count) {
    float *memory;
    check(cudaMalloc(&memory, count * sizeof *memory));
    check(cudaMemset(memory, 0, count * sizeof *memory));
    return memory;
}

int main(int, char **words) {
    std::string program = words[1];
    float *x = zeros(LARGE), *y = zeros(LARGE), *z = zeros(SMALL);
    cudaStream_t first, second;
    check(cudaStreamCreate(&first));
    check(cudaStreamCreate(&second));
    std::vector<int> sizes = {1};
    while (sizes.size() < 100) sizes.push_back(sizes.back() * 1.1 + 1);

    for (int count; scanf("%*s %d", &count) == 1;) {
        printf("{\"times_s\": [");
        for (int step = 0; step < count; step++) {
            double began_s = now_s();
            for (int i = 0; program == "streams" && i < 40; i++) {
                blend<<<LARGE / BLOCK, BLOCK, 0, first>>>(x, y);
                iterate<<<SMALL / BLOCK, BLOCK, 0, second>>>(z, 10000);
            }
            for (int i = 0; program == "launches" && i < 500; i++) tally<<<1, 32, 0, first>>>(z, 1);
            for (int i = 0; program == "paced" && i < 15000; i++) {
                while (now_s() < began_s + i / PACED_PER_S) continue;
                tally<<<1, 32, 0, first>>>(z, sizes[i % sizes.size()]);
            }
            double enqueued_s = now_s();
            check(cudaDeviceSynchronize());
            printf("%s[%.7f, %.7f, %.7f]", step ? ", " : "", began_s, enqueued_s, now_s());
        }
        float results[2];
        check(cudaMemcpy(&results[0], x, sizeof *x, cudaMemcpyDeviceToHost));
        check(cudaMemcpy(&results[1], z, sizeof *z, cudaMemcpyDeviceToHost));
        printf("], \"digest\": \"%a %a\"}\n", results[0], results[1]);
        fflush(stdout);
    }
}
