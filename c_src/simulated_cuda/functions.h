/* Every function of the simulated driver, as X(name, symbol's suffix, CUDA version that brought it, parameters...).
 * A test compares them with NVIDIA's header. */
#pragma once

#define LAUNCH_PARAMETERS \
    CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **
#define LIBRARY_OPTIONS CUjit_option *, void **, unsigned, CUlibraryOption *, void **, unsigned

// clang-format off
#define FUNCTIONS_UP_TO_11_4(X) \
    X(cuInit, , 2000, unsigned) \
    X(cuDriverGetVersion, , 2020, int *) \
    X(cuGetProcAddress, , 11030, const char *, void **, int, cuuint64_t) \
    X(cuDeviceGet, , 2000, CUdevice *, int) \
    X(cuDeviceGetCount, , 2000, int *) \
    X(cuDeviceGetName, , 2000, char *, int, CUdevice) \
    X(cuDeviceGetUuid, , 9020, CUuuid *, CUdevice) \
    X(cuDeviceGetUuid, _v2, 11040, CUuuid *, CUdevice) \
    X(cuDeviceGetPCIBusId, , 4010, char *, int, CUdevice) \
    X(cuDeviceGetAttribute, , 2000, int *, CUdevice_attribute, CUdevice) \
    X(cuDevicePrimaryCtxRetain, , 7000, CUcontext *, CUdevice) \
    X(cuDevicePrimaryCtxRelease, , 7000, CUdevice) \
    X(cuDevicePrimaryCtxRelease, _v2, 11000, CUdevice) \
    X(cuDevicePrimaryCtxReset, , 7000, CUdevice) \
    X(cuDevicePrimaryCtxReset, _v2, 11000, CUdevice) \
    X(cuDevicePrimaryCtxGetState, , 7000, CUdevice, unsigned *, int *) \
    X(cuCtxCreate, _v2, 3020, CUcontext *, unsigned, CUdevice) \
    X(cuCtxCreate, _v3, 11040, CUcontext *, CUexecAffinityParam *, int, unsigned, CUdevice) \
    X(cuCtxDestroy, _v2, 4000, CUcontext) \
    X(cuCtxPushCurrent, _v2, 4000, CUcontext) \
    X(cuCtxPopCurrent, _v2, 4000, CUcontext *) \
    X(cuCtxSetCurrent, , 4000, CUcontext) \
    X(cuCtxGetCurrent, , 4000, CUcontext *) \
    X(cuCtxGetDevice, , 2000, CUdevice *) \
    X(cuCtxSynchronize, , 2000, void) \
    X(cuMemAlloc, _v2, 3020, CUdeviceptr *, size_t) \
    X(cuMemFree, _v2, 3020, CUdeviceptr) \
    X(cuMemcpyHtoD, _v2, 3020, CUdeviceptr, const void *, size_t) \
    X(cuMemcpyHtoD, _v2_ptds, 7000, CUdeviceptr, const void *, size_t) \
    X(cuMemcpyDtoH, _v2, 3020, void *, CUdeviceptr, size_t) \
    X(cuMemcpyDtoH, _v2_ptds, 7000, void *, CUdeviceptr, size_t) \
    X(cuStreamCreate, , 2000, CUstream *, unsigned) \
    X(cuStreamDestroy, _v2, 4000, CUstream) \
    X(cuStreamGetCtx, , 9020, CUstream, CUcontext *) \
    X(cuStreamGetCtx, _ptsz, 9020, CUstream, CUcontext *) \
    X(cuStreamQuery, , 2000, CUstream) \
    X(cuStreamQuery, _ptsz, 7000, CUstream) \
    X(cuStreamSynchronize, , 2000, CUstream) \
    X(cuStreamSynchronize, _ptsz, 7000, CUstream) \
    X(cuStreamWaitEvent, , 3020, CUstream, CUevent, unsigned) \
    X(cuStreamWaitEvent, _ptsz, 7000, CUstream, CUevent, unsigned) \
    X(cuStreamBeginCapture, _v2, 10010, CUstream, CUstreamCaptureMode) \
    X(cuStreamBeginCapture, _v2_ptsz, 10010, CUstream, CUstreamCaptureMode) \
    X(cuStreamEndCapture, , 10000, CUstream, CUgraph *) \
    X(cuStreamEndCapture, _ptsz, 10000, CUstream, CUgraph *) \
    X(cuStreamIsCapturing, , 10000, CUstream, CUstreamCaptureStatus *) \
    X(cuStreamIsCapturing, _ptsz, 10000, CUstream, CUstreamCaptureStatus *) \
    X(cuThreadExchangeStreamCaptureMode, , 10010, CUstreamCaptureMode *) \
    X(cuEventCreate, , 2000, CUevent *, unsigned) \
    X(cuEventDestroy, _v2, 4000, CUevent) \
    X(cuEventRecord, , 2000, CUevent, CUstream) \
    X(cuEventRecord, _ptsz, 7000, CUevent, CUstream) \
    X(cuEventQuery, , 2000, CUevent) \
    X(cuEventSynchronize, , 2000, CUevent) \
    X(cuEventElapsedTime, , 2000, float *, CUevent, CUevent) \
    X(cuModuleLoad, , 2000, CUmodule *, const char *) \
    X(cuModuleLoadData, , 2000, CUmodule *, const void *) \
    X(cuModuleLoadDataEx, , 2010, CUmodule *, const void *, unsigned, CUjit_option *, void **) \
    X(cuModuleLoadFatBinary, , 2000, CUmodule *, const void *) \
    X(cuModuleUnload, , 2000, CUmodule) \
    X(cuModuleGetFunction, , 2000, CUfunction *, CUmodule, const char *) \
    X(cuFuncGetModule, , 11000, CUmodule *, CUfunction) \
    X(cuLaunchKernel, , 4000, LAUNCH_PARAMETERS, void **) \
    X(cuLaunchKernel, _ptsz, 7000, LAUNCH_PARAMETERS, void **) \
    X(cuLaunchCooperativeKernel, , 9000, LAUNCH_PARAMETERS) \
    X(cuLaunchCooperativeKernel, _ptsz, 9000, LAUNCH_PARAMETERS) \
    X(cuGraphCreate, , 10000, CUgraph *, unsigned) \
    X(cuGraphDestroy, , 10000, CUgraph) \
    X(cuGraphAddChildGraphNode, , 10000, CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUgraph) \
    X(cuGraphChildGraphNodeGetGraph, , 10000, CUgraphNode, CUgraph *) \
    X(cuGraphGetNodes, , 10000, CUgraph, CUgraphNode *, size_t *) \
    X(cuGraphNodeGetType, , 10000, CUgraphNode, CUgraphNodeType *) \
    X(cuGraphKernelNodeGetParams, , 10000, CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v1 *) \
    X(cuGraphInstantiate, , 10000, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t) \
    X(cuGraphInstantiate, _v2, 11000, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t) \
    X(cuGraphInstantiateWithFlags, , 11040, CUgraphExec *, CUgraph, unsigned long long) \
    X(cuGraphExecUpdate, , 10020, CUgraphExec, CUgraph, CUgraphNode *, CUgraphExecUpdateResult *) \
    X(cuGraphExecDestroy, , 10000, CUgraphExec) \
    X(cuGraphLaunch, , 10000, CUgraphExec, CUstream) \
    X(cuGraphLaunch, _ptsz, 10000, CUgraphExec, CUstream)

#define FUNCTIONS_UP_TO_13_0(X) \
    X(cuGetProcAddress, _v2, 12000, const char *, void **, int, cuuint64_t, CUdriverProcAddressQueryResult *) \
    X(cuCtxCreate, _v4, 12050, CUcontext *, CUctxCreateParams *, unsigned, CUdevice) \
    X(cuCtxGetDevice, _v2, 13000, CUdevice *, CUcontext) \
    X(cuCtxSynchronize, _v2, 13000, CUcontext) \
    X(cuStreamGetCtx, _v2, 12050, CUstream, CUcontext *, CUgreenCtx *) \
    X(cuStreamGetCtx, _v2_ptsz, 12050, CUstream, CUcontext *, CUgreenCtx *) \
    X(cuEventElapsedTime, _v2, 12080, float *, CUevent, CUevent) \
    X(cuLibraryLoadData, , 12000, CUlibrary *, const void *, LIBRARY_OPTIONS) \
    X(cuLibraryLoadFromFile, , 12000, CUlibrary *, const char *, LIBRARY_OPTIONS) \
    X(cuLibraryUnload, , 12000, CUlibrary) \
    X(cuLibraryGetKernel, , 12000, CUkernel *, CUlibrary, const char *) \
    X(cuLibraryGetModule, , 12000, CUmodule *, CUlibrary) \
    X(cuKernelGetFunction, , 12000, CUfunction *, CUkernel) \
    X(cuKernelGetLibrary, , 12050, CUlibrary *, CUkernel) \
    X(cuKernelGetName, , 12030, const char **, CUkernel) \
    X(cuKernelGetParamInfo, , 12040, CUkernel, size_t, size_t *, size_t *) \
    X(cuFuncGetName, , 12030, const char **, CUfunction) \
    X(cuFuncGetParamInfo, , 12040, CUfunction, size_t, size_t *, size_t *) \
    X(cuLaunchKernelEx, , 11060, const CUlaunchConfig *, CUfunction, void **, void **) \
    X(cuLaunchKernelEx, _ptsz, 11060, const CUlaunchConfig *, CUfunction, void **, void **) \
    X(cuGraphKernelNodeGetParams, _v2, 12000, CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2 *) \
    X(cuGraphInstantiateWithParams, , 12000, CUgraphExec *, CUgraph, CUDA_GRAPH_INSTANTIATE_PARAMS *) \
    X(cuGraphInstantiateWithParams, _ptsz, 12000, CUgraphExec *, CUgraph, CUDA_GRAPH_INSTANTIATE_PARAMS *) \
    X(cuGraphExecUpdate, _v2, 12000, CUgraphExec, CUgraph, CUgraphExecUpdateResultInfo *)

/* Made up: a later CUDA that gives a known name other parameters. */
#define FUNCTIONS_OF_THE_FUTURE(X) \
    X(cuLaunchKernel, _v2, 14000, void **, const CUlaunchConfig *, CUfunction)
// clang-format on
