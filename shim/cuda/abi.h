/* The part of the CUDA driver's binary interface that the shim uses, so that building it needs no CUDA toolkit. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef void *handle; /* any of the driver's objects but a device, which is an int */

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_NOT_PERMITTED = 800,
    CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
    CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34,
    CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50,
    CU_DEVICE_ATTRIBUTE_MPS_ENABLED = 133,
    CU_GET_PROC_ADDRESS_LEGACY_STREAM = 1,
    CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2,
    CU_GRAPH_NODE_TYPE_KERNEL = 0,
    CU_GRAPH_NODE_TYPE_GRAPH = 4,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_STREAM_CAPTURE_STATUS_NONE = 0,
};
#define CU_STREAM_LEGACY ((handle)1)
#define CU_STREAM_PER_THREAD ((handle)2)

/* CUlaunchConfig. */
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    handle stream;
    void *attributes;
    unsigned attribute_count;
} launch_config;

/* CUDA_KERNEL_NODE_PARAMS_v2. The first version ends before `kernel`. */
typedef struct {
    handle function;
    unsigned grid[3], block[3], shared_bytes;
    void **values, **extra;
    handle kernel, context;
} kernel_node;

#define SIZE_PARAMETERS unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
#define SIZE_ARGUMENTS gx, gy, gz, bx, by, bz, shared

/* X(name, name for cuGetProcAddress, version, hook, parameters, arguments): the calls that the shim intercepts. The
 * version is one for which cuGetProcAddress gives this very function. A hook's first argument is the function, and a
 * launch's second is the stream that NULL stands for. */
#define LAUNCHES(X, suffix) \
    X(cuLaunchKernel##suffix, cuLaunchKernel, 11030, on_launch, \
      (handle f, SIZE_PARAMETERS, handle stream, void **values, void **extra), \
      (f, SIZE_ARGUMENTS, stream, values, extra)) \
    X(cuLaunchKernelEx##suffix, cuLaunchKernelEx, 11060, on_extended_launch, \
      (const launch_config *config, handle f, void **values, void **extra), (config, f, values, extra)) \
    X(cuLaunchCooperativeKernel##suffix, cuLaunchCooperativeKernel, 11030, on_cooperative_launch, \
      (handle f, SIZE_PARAMETERS, handle stream, void **values), (f, SIZE_ARGUMENTS, stream, values)) \
    X(cuGraphLaunch##suffix, cuGraphLaunch, 11030, on_graph_launch, (handle exec, handle stream), (exec, stream))

#define GRAPHS(X) \
    X(cuGraphInstantiate, cuGraphInstantiate, 10000, on_instantiate, \
      (handle * exec, handle graph, handle * node, char *log, size_t size), (exec, graph, node, log, size)) \
    X(cuGraphInstantiate_v2, cuGraphInstantiate, 11030, on_instantiate, \
      (handle * exec, handle graph, handle * node, char *log, size_t size), (exec, graph, node, log, size)) \
    X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, on_instantiate_with_flags, \
      (handle * exec, handle graph, unsigned long long flags), (exec, graph, flags)) \
    X(cuGraphInstantiateWithParams, cuGraphInstantiateWithParams, 12000, on_instantiate_with_params, \
      (handle * exec, handle graph, void *params), (exec, graph, params)) \
    X(cuGraphInstantiateWithParams_ptsz, cuGraphInstantiateWithParams, 12000, on_instantiate_with_params, \
      (handle * exec, handle graph, void *params), (exec, graph, params)) \
    X(cuGraphExecDestroy, cuGraphExecDestroy, 11030, on_graph_destroy, (handle exec), (exec))

#define MODULES(X) \
    X(cuModuleLoad, cuModuleLoad, 11030, on_module_file, (handle * module, const char *path), (module, path)) \
    X(cuModuleLoadData, cuModuleLoadData, 11030, on_module, (handle * module, const void *image), (module, image)) \
    X(cuModuleLoadFatBinary, cuModuleLoadFatBinary, 11030, on_module, (handle * module, const void *image), \
      (module, image)) \
    X(cuModuleLoadDataEx, cuModuleLoadDataEx, 11030, on_module_with_options, \
      (handle * module, const void *image, unsigned count, void *options, void **values), \
      (module, image, count, options, values)) \
    X(cuLibraryLoadData, cuLibraryLoadData, 12000, on_library, \
      (handle * library, const void *image, OPTION_PARAMETERS), (library, image, OPTION_ARGUMENTS)) \
    X(cuLibraryLoadFromFile, cuLibraryLoadFromFile, 12000, on_library_file, \
      (handle * library, const char *path, OPTION_PARAMETERS), (library, path, OPTION_ARGUMENTS)) \
    X(cuLibraryGetModule, cuLibraryGetModule, 12000, on_get_module, (handle * module, handle library), \
      (module, library)) \
    X(cuModuleGetFunction, cuModuleGetFunction, 11030, on_get_function, (handle * f, handle module, const char *name), \
      (f, module, name)) \
    X(cuLibraryGetKernel, cuLibraryGetKernel, 12000, on_get_kernel, (handle * f, handle library, const char *name), \
      (f, library, name)) \
    X(cuKernelGetFunction, cuKernelGetFunction, 12000, on_get_kernels_function, (handle * f, handle kernel), \
      (f, kernel)) \
    X(cuModuleUnload, cuModuleUnload, 11030, on_unload, (handle module), (module)) \
    X(cuLibraryUnload, cuLibraryUnload, 12000, on_unload, (handle library), (library))
#define OPTION_PARAMETERS \
    void *jit_options, void **jit_values, unsigned jit_count, void *options, void **values, unsigned count
#define OPTION_ARGUMENTS jit_options, jit_values, jit_count, options, values, count

#define LIFETIMES(X) \
    X(cuStreamDestroy, cuStreamDestroy, 3020, on_stream_destroy, (handle stream), (stream)) \
    X(cuStreamDestroy_v2, cuStreamDestroy, 11030, on_stream_destroy, (handle stream), (stream)) \
    X(cuCtxDestroy, cuCtxDestroy, 3020, on_context_destroy, (handle context), (context)) \
    X(cuCtxDestroy_v2, cuCtxDestroy, 11030, on_context_destroy, (handle context), (context)) \
    X(cuCtxDetach, cuCtxDetach, 11030, on_context_destroy, (handle context), (context)) \
    X(cuGreenCtxDestroy, cuGreenCtxDestroy, 12040, on_green_context_destroy, (handle green), (green)) \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 11030, on_primary_retain, (handle * context, int device), \
      (context, device)) \
    X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 10020, on_primary_reset, (int device), (device)) \
    X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11030, on_primary_reset, (int device), (device)) \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 10020, on_primary_release, (int device), (device)) \
    X(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 11030, on_primary_release, (int device), (device))

#define LOOK_UPS(X) \
    X(cuGetProcAddress, cuGetProcAddress, 11030, on_look_up, \
      (const char *name, void **found, int version, uint64_t flags), (name, found, version, flags)) \
    X(cuGetProcAddress_v2, cuGetProcAddress, 12000, on_look_up_with_status, \
      (const char *name, void **found, int version, uint64_t flags, void *status), \
      (name, found, version, flags, status))

#define ALL_BUT_LAUNCHES(X) GRAPHS(X) MODULES(X) LIFETIMES(X) LOOK_UPS(X)
#define HOOKED(X) LAUNCHES(X, ) LAUNCHES(X, _ptsz) ALL_BUT_LAUNCHES(X)

/* X(name, parameters): the calls that the shim makes. One that an older driver lacks gives CUDA_ERROR_NOT_FOUND. */
#define CALLED(X) \
    X(cuCtxFromGreenCtx, (handle *, handle green)) \
    X(cuCtxGetCurrent, (handle *)) \
    X(cuCtxGetDevice, (int *)) \
    X(cuCtxPopCurrent_v2, (handle *)) \
    X(cuCtxPushCurrent_v2, (handle)) \
    X(cuDeviceGetAttribute, (int *, int attribute, int device)) \
    X(cuDeviceGetName, (char *, int size, int device)) \
    X(cuDeviceGetUuid, (void *, int device)) \
    X(cuDeviceGetUuid_v2, (void *, int device)) \
    X(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *is_active)) \
    X(cuEventCreate, (handle *, unsigned flags)) \
    X(cuEventDestroy_v2, (handle)) \
    X(cuEventElapsedTime, (float *ms, handle from, handle to)) \
    X(cuEventQuery, (handle)) \
    X(cuEventRecord, (handle event, handle stream)) \
    X(cuFuncGetModule, (handle *, handle f)) \
    X(cuFuncGetName, (const char **, handle f)) \
    X(cuFuncGetParamInfo, (handle f, size_t index, size_t *offset, size_t *size)) \
    X(cuGraphChildGraphNodeGetGraph, (handle node, handle *)) \
    X(cuGraphGetNodes, (handle graph, handle *, size_t *count)) \
    X(cuGraphKernelNodeGetParams, (handle node, kernel_node *)) \
    X(cuGraphKernelNodeGetParams_v2, (handle node, kernel_node *)) \
    X(cuGraphNodeGetType, (handle node, int *)) \
    X(cuKernelGetLibrary, (handle *, handle kernel)) \
    X(cuKernelGetName, (const char **, handle kernel)) \
    X(cuKernelGetParamInfo, (handle kernel, size_t index, size_t *offset, size_t *size)) \
    X(cuStreamGetCtx, (handle stream, handle *)) \
    X(cuStreamIsCapturing, (handle stream, int *status)) \
    X(cuThreadExchangeStreamCaptureMode, (int *))

#define AS_HOOKED_TYPE(name, base, version, hook, parameters, arguments) typedef int(*name##_call) parameters;
HOOKED(AS_HOOKED_TYPE)

/* The driver's own functions. A hooked one that it lacks is NULL. */
#define AS_HOOKED_FIELD(name, base, version, hook, parameters, arguments) name##_call name;
#define AS_CALLED_FIELD(name, parameters) int(*name) parameters;
typedef struct {
    HOOKED(AS_HOOKED_FIELD)
    CALLED(AS_CALLED_FIELD)
} cuda;
