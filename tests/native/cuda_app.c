/* cuda_app ROUTE PTX ways | threads | steady KERNEL BLOCKS COUNT: launches kernels, and prints
 * how many of the main thread's ran.
 *
 * ROUTE is how it reaches the driver:
 *   linked            built with -DLINKED, against libcuda
 *   dlsym             opens libcuda.so.1, and looks each function up in it
 *   /PATH             the same, by the library's path
 *   runtime           as CUDA's runtime does: finds cuGetProcAddress, asks it for itself, and then for the rest
 *   runtime-per-thread, and linked or dlsym with that ending: where the null stream is the thread's own
 *
 * It is also built as a library, to stand for a Python extension. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../c_src/simulated_cuda/functions.h"
#include "../../c_src/simulated_cuda/types.h"

#define DECLARED(name, suffix, since, ...) CUresult name##suffix(__VA_ARGS__);
FUNCTIONS_UP_TO_11_4(DECLARED)
FUNCTIONS_UP_TO_13_0(DECLARED)

/* X(name, its symbol's suffix, that of the per-thread variant) */
#define USED(X) \
    X(cuInit, , ) \
    X(cuDevicePrimaryCtxRetain, , ) \
    X(cuCtxCreate, _v4, _v4) \
    X(cuCtxDestroy, _v2, _v2) \
    X(cuCtxSetCurrent, , ) \
    X(cuModuleLoad, , ) \
    X(cuModuleGetFunction, , ) \
    X(cuMemAlloc, _v2, _v2) \
    X(cuMemcpyDtoH, _v2, _v2_ptds) \
    X(cuStreamCreate, , ) \
    X(cuStreamDestroy, _v2, _v2) \
    X(cuStreamSynchronize, , _ptsz) \
    X(cuStreamBeginCapture, _v2, _v2_ptsz) \
    X(cuStreamEndCapture, , _ptsz) \
    X(cuGraphInstantiateWithFlags, , ) \
    X(cuGraphExecDestroy, , ) \
    X(cuGraphLaunch, , _ptsz) \
    X(cuLaunchKernel, , _ptsz) \
    X(cuLaunchKernelEx, , _ptsz) \
    X(cuLaunchCooperativeKernel, , _ptsz)

#define AS_FIELD(name, suffix, per_thread_suffix) __typeof__(name##suffix) *name;
static struct {
    USED(AS_FIELD)
} cu;

static bool is_per_thread;
static const char *ptx_path;
static CUcontext primary;
static _Thread_local CUmodule module;
static _Thread_local CUdeviceptr counter;
#define PARAMETERS ((void *[]){&counter, &(unsigned){1000}})

#define CHECK(call) check(call, #call)
static void check(int status, const char *what) {
    if (!status) return;
    fprintf(stderr, "%s gave %d\n", what, status);
    exit(1);
}

#ifdef LINKED

static void find_functions(const char *route) {
    CHECK(strncmp(route, "linked", strlen("linked")));
#define BY_LINKING(name, suffix, per_thread_suffix) cu.name = is_per_thread ? name##per_thread_suffix : name##suffix;
    USED(BY_LINKING)
}

#else

/* Gives null for a function that the driver is too old for. */
static void *as_the_runtime_does(void *driver, const char *name) {
    __typeof__(cuDriverGetVersion) *get_version = dlsym(driver, "cuDriverGetVersion");
    __typeof__(cuGetProcAddress_v2) *get = dlsym(driver, "cuGetProcAddress_v2");
    __typeof__(cuGetProcAddress) *old_get = dlsym(driver, "cuGetProcAddress");
    int version, flags = is_per_thread ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : 0;
    void *found = NULL;
    CHECK(get_version(&version));
    if (get) {
        CHECK(get("cuGetProcAddress", (void **)&get, 12000, 0, NULL));
        CHECK(get(name, &found, 13000, flags, NULL));
    } else {
        CHECK(old_get("cuGetProcAddress", (void **)&old_get, version, 0));
        old_get(name, &found, version, flags);
    }
    return found;
}

static void find_functions(const char *route) {
    void *driver = dlopen(route[0] == '/' ? route : "libcuda.so.1", RTLD_NOW);
    CHECK(!driver);
#define BY_ASKING(name, suffix, per_thread_suffix) cu.name = as_the_runtime_does(driver, #name);
#define BY_DLSYM(name, suffix, per_thread_suffix) \
    cu.name = dlsym(driver, is_per_thread ? #name #per_thread_suffix : #name #suffix);
    if (!strncmp(route, "runtime", strlen("runtime"))) {
        USED(BY_ASKING)
    } else {
        USED(BY_DLSYM)
    }
}

#endif

static CUfunction function(const char *name) {
    CUfunction found;
    CHECK(cu.cuModuleGetFunction(&found, module, name));
    return found;
}

static void launch(CUfunction kernel, unsigned blocks, CUstream stream) {
    CHECK(cu.cuLaunchKernel(kernel, blocks, 1, 1, 32, 1, 1, 0, stream, PARAMETERS, NULL));
}

static CUgraphExec capture_three(CUstream stream, CUstreamCaptureMode mode) {
    CUgraph graph;
    CUgraphExec executable;
    CHECK(cu.cuStreamBeginCapture(stream, mode));
    for (int i = 0; i < 3; i++) launch(function("stream"), 100, stream);
    CHECK(cu.cuStreamEndCapture(stream, &graph));
    CHECK(cu.cuGraphInstantiateWithFlags(&executable, graph, 0));
    return executable;
}

/* Launches `spin` 7 times, or 5 without extended launches, and a graph of 3 `stream` twice. */
static void ways(void) {
    CUfunction spin = function("spin");
    CUstream created;
    CHECK(cu.cuStreamCreate(&created, 0));
    for (CUstream *stream = (CUstream[]){NULL, created}, *end = stream + 2; stream < end; stream++) {
        launch(spin, 100, *stream);
        CHECK(cu.cuLaunchCooperativeKernel(spin, 100, 1, 1, 32, 1, 1, 0, *stream, PARAMETERS));
        CUlaunchConfig config = {100, 1, 1, 32, 1, 1, .hStream = *stream};
        if (cu.cuLaunchKernelEx) CHECK(cu.cuLaunchKernelEx(&config, spin, PARAMETERS, NULL));
    }
    launch(spin, 100, CU_STREAM_PER_THREAD);

    CUgraphExec executable = capture_three(is_per_thread ? NULL : created, CU_STREAM_CAPTURE_MODE_GLOBAL);
    CHECK(cu.cuGraphLaunch(executable, NULL));
    CHECK(cu.cuGraphLaunch(executable, created));
}

/* Each round launches `spin` 20 times and a graph once. Every other one has a context that ends with its work queued.
 */
static void *churn(void *unused) {
    for (int round = 0; round < 40; round++) {
        CUcontext own = NULL;
        CUstream stream;
        CHECK(round % 2 ? cu.cuCtxCreate(&own, NULL, 0, 0) : cu.cuCtxSetCurrent(primary));
        CHECK(cu.cuModuleLoad(&module, ptx_path));
        CHECK(cu.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        for (int i = 0; i < 20; i++)
            launch(function("spin"), 1 + 10 * i + round, i % 2 ? stream : CU_STREAM_PER_THREAD);
        CUgraphExec executable = capture_three(stream, round % 3);
        CHECK(cu.cuGraphLaunch(executable, stream));
        CHECK(cu.cuGraphExecDestroy(executable));
        CHECK(own ? cu.cuCtxDestroy(own) : cu.cuStreamDestroy(stream));
    }
    return unused;
}

static void threads(void) {
    pthread_t all[6];
    for (int i = 0; i < 6; i++) CHECK(pthread_create(all + i, NULL, churn, NULL));
    for (int i = 0; i < 6; i++) CHECK(pthread_join(all[i], NULL));
}

static void steady(CUfunction kernel, unsigned blocks, long count) {
    for (long i = 0; i < count; i++) launch(kernel, blocks, NULL);
}

int main(int count, char **words) {
    CHECK(count != 4 && count != 7);
    is_per_thread = strstr(words[1], "-per-thread");
    find_functions(words[1]);
    ptx_path = words[2];
    CHECK(cu.cuInit(0));
    CHECK(cu.cuDevicePrimaryCtxRetain(&primary, 0));
    CHECK(cu.cuCtxSetCurrent(primary));
    CHECK(cu.cuModuleLoad(&module, ptx_path));
    CHECK(cu.cuMemAlloc(&counter, 16));
    if (!strcmp(words[3], "ways"))
        ways();
    else if (!strcmp(words[3], "threads"))
        threads();
    else
        steady(function(words[4]), atoi(words[5]), atol(words[6]));
    unsigned ran;
    CHECK(cu.cuStreamSynchronize(CU_STREAM_LEGACY));
    CHECK(cu.cuMemcpyDtoH(&ran, counter, sizeof ran));
    printf("%u\n", ran);
    return fflush(stdout);
}
