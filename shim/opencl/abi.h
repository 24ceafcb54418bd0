/* The part of OpenCL's binary interface that the shim uses, so that building it needs no OpenCL headers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef void *handle; /* any OpenCL object */
typedef void (*build_callback)(handle, void *);

enum {
    CL_SUCCESS = 0,
    CL_COMPLETE = 0,
    CL_INVALID_VALUE = -30,
    CL_INVALID_OPERATION = -59,
    CL_QUEUE_OUT_OF_ORDER = 1,
    CL_QUEUE_PROFILING = 2,
    CL_DEVICE_NAME = 0x102B,
    CL_DEVICE_VERSION = 0x102F,
    CL_DEVICE_EXTENSIONS = 0x1030,
    CL_DEVICE_PLATFORM = 0x1031,
    CL_DEVICE_UUID = 0x106A,
    CL_DEVICE_PCI_BUS_INFO = 0x410F,
    CL_DEVICE_PCI_BUS_NV = 0x4008,
    CL_DEVICE_PCI_SLOT_NV = 0x4009,
    CL_DEVICE_PCI_DOMAIN_NV = 0x400A,
    CL_DEVICE_TOPOLOGY_AMD = 0x4037,
    CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD = 1,
    CL_QUEUE_CONTEXT = 0x1090,
    CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093,
    CL_PROGRAM_DEVICES = 0x1163,
    CL_PROGRAM_SOURCE = 0x1164,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_IL = 0x1169,
    CL_PROGRAM_BUILD_OPTIONS = 0x1182,
    CL_KERNEL_FUNCTION_NAME = 0x1190,
    CL_KERNEL_PROGRAM = 0x1194,
    CL_EVENT_STATUS = 0x11D3,
    CL_PROFILING_START = 0x1282,
    CL_PROFILING_END = 0x1283,
    CL_LAYER_API_VERSION = 0x4240,
    CL_LAYER_NAME = 0x4241,
};
#define CL_DEVICE_TYPE_ALL 0xFFFFFFFFu

#define INFO_PARAMETERS (handle object, unsigned what, size_t size, void *value, size_t *needed)
#define WAIT_PARAMETERS unsigned waits, const handle *wait_list, handle *event

/* X(place in the dispatch table, result, name, parameters, arguments): the calls that the shim intercepts. */
#define HOOKED(X) \
    X(7, int, clReleaseContext, (handle context), (context)) \
    X(10, int, clRetainCommandQueue, (handle queue), (queue)) \
    X(11, int, clReleaseCommandQueue, (handle queue), (queue)) \
    X(14, handle, clCreateBuffer, (handle context, uint64_t flags, size_t size, void *host, int *error), \
      (context, flags, size, host, error)) \
    X(18, int, clReleaseMemObject, (handle memory), (memory)) \
    X(24, int, clReleaseSampler, (handle sampler), (sampler)) \
    X(27, handle, clCreateProgramWithBinary, \
      (handle context, unsigned count, const handle *devices, const size_t *sizes, const unsigned char **binaries, \
       int *statuses, int *error), \
      (context, count, devices, sizes, binaries, statuses, error)) \
    X(29, int, clReleaseProgram, (handle program), (program)) \
    X(30, int, clBuildProgram, \
      (handle program, unsigned count, const handle *devices, const char *options, build_callback done, void *data), \
      (program, count, devices, options, done, data)) \
    X(32, int, clGetProgramInfo, INFO_PARAMETERS, (object, what, size, value, needed)) \
    X(36, int, clRetainKernel, (handle kernel), (kernel)) \
    X(37, int, clReleaseKernel, (handle kernel), (kernel)) \
    X(38, int, clSetKernelArg, (handle kernel, unsigned index, size_t size, const void *value), \
      (kernel, index, size, value)) \
    X(59, int, clEnqueueNDRangeKernel, \
      (handle queue, handle kernel, unsigned dimensions, const size_t *offset, const size_t *global, \
       const size_t *local, WAIT_PARAMETERS), \
      (queue, kernel, dimensions, offset, global, local, waits, wait_list, event)) \
    X(60, int, clEnqueueTask, (handle queue, handle kernel, WAIT_PARAMETERS), \
      (queue, kernel, waits, wait_list, event)) \
    X(95, int, clReleaseDevice, (handle device), (device)) \
    X(98, int, clCompileProgram, \
      (handle program, unsigned count, const handle *devices, const char *options, unsigned header_count, \
       const handle *headers, const char **names, build_callback done, void *data), \
      (program, count, devices, options, header_count, headers, names, done, data)) \
    X(99, handle, clLinkProgram, \
      (handle context, unsigned count, const handle *devices, const char *options, unsigned unit_count, \
       const handle *units, build_callback done, void *data, int *error), \
      (context, count, devices, options, unit_count, units, done, data, error)) \
    X(137, handle, clCloneKernel, (handle kernel, int *error), (kernel, error))

/* Those that it only calls. */
#define CALLED(X) \
    X(2, int, clGetDeviceIDs, (handle platform, uint64_t type, unsigned room, handle *devices, unsigned *count), ) \
    X(3, int, clGetDeviceInfo, INFO_PARAMETERS, ) \
    X(12, int, clGetCommandQueueInfo, INFO_PARAMETERS, ) \
    X(33, int, clGetProgramBuildInfo, \
      (handle, handle device, unsigned what, size_t size, void *value, size_t *needed), ) \
    X(39, int, clGetKernelInfo, INFO_PARAMETERS, ) \
    X(42, int, clGetEventInfo, INFO_PARAMETERS, ) \
    X(43, int, clRetainEvent, (handle event), ) \
    X(44, int, clReleaseEvent, (handle event), ) \
    X(45, int, clGetEventProfilingInfo, INFO_PARAMETERS, ) \
    X(46, int, clFlush, (handle queue), ) \
    X(84, handle, clCreateUserEvent, (handle context, int *error), ) \
    X(85, int, clSetUserEventStatus, (handle event, int status), ) \
    X(105, int, clEnqueueMarkerWithWaitList, (handle queue, WAIT_PARAMETERS), )

/* Whatever comes after the shim on one route: the loader, or the next layer. */
#define AS_FIELD(place, result, name, parameters, arguments) result(*name) parameters;
typedef struct {
    HOOKED(AS_FIELD)
    CALLED(AS_FIELD)
} opencl;

#define UNPACK(...) __VA_ARGS__
#define WITH_FIRST(first, ...) (first, __VA_ARGS__)
#define PREPEND(first, list) WITH_FIRST(first, UNPACK list)
#define AS_HOOK(place, result, name, parameters, arguments) result on_##name PREPEND(const opencl *cl, parameters);
HOOKED(AS_HOOK)
