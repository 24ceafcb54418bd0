/* The variants in which the null stream is the thread's own, and not the legacy one. */
#include "driver.h"

static CUstream own(CUstream stream) { return stream ? stream : CU_STREAM_PER_THREAD; }

CUresult cuStreamGetCtx_ptsz(CUstream stream, CUcontext *context) { return cuStreamGetCtx(own(stream), context); }
CUresult cuStreamQuery_ptsz(CUstream stream) { return cuStreamQuery(own(stream)); }
CUresult cuStreamSynchronize_ptsz(CUstream stream) { return cuStreamSynchronize(own(stream)); }
CUresult cuStreamEndCapture_ptsz(CUstream stream, CUgraph *graph) { return cuStreamEndCapture(own(stream), graph); }
CUresult cuEventRecord_ptsz(CUevent event, CUstream stream) { return cuEventRecord(event, own(stream)); }
CUresult cuGraphLaunch_ptsz(CUgraphExec executable, CUstream stream) { return cuGraphLaunch(executable, own(stream)); }

CUresult cuStreamGetCtx_v2_ptsz(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    return cuStreamGetCtx_v2(own(stream), context, green);
}

CUresult cuStreamWaitEvent_ptsz(CUstream stream, CUevent event, unsigned flags) {
    return cuStreamWaitEvent(own(stream), event, flags);
}

CUresult cuStreamBeginCapture_v2_ptsz(CUstream stream, CUstreamCaptureMode mode) {
    return cuStreamBeginCapture_v2(own(stream), mode);
}

CUresult cuStreamIsCapturing_ptsz(CUstream stream, CUstreamCaptureStatus *status) {
    return cuStreamIsCapturing(own(stream), status);
}

CUresult cuGraphInstantiateWithParams_ptsz(CUgraphExec *executable, CUgraph graph,
                                           CUDA_GRAPH_INSTANTIATE_PARAMS *options) {
    return cuGraphInstantiateWithParams(executable, graph, options);
}

CUresult cuLaunchKernel_ptsz(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                             void **parameters, void **extra) {
    return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, own(stream),
                          parameters, extra);
}

CUresult cuLaunchCooperativeKernel_ptsz(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                        CUstream stream, void **parameters) {
    return cuLaunchCooperativeKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                                     own(stream), parameters);
}

CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    REQUIRE(config);
    CUlaunchConfig changed = *config;
    changed.hStream = own(config->hStream);
    return cuLaunchKernelEx(&changed, function, parameters, extra);
}
