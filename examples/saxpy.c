/* An ordinary OpenCL program, which knows nothing of clfreq.
 *
 *     cc examples/saxpy.c -o saxpy -lOpenCL
 *     clfreq run --policy energy -- ./saxpy [LAUNCHES]
 */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZE = 1 << 22, MAX_PLATFORMS = 16 };
static const char *source =
    "kernel void saxpy(global float *y, global const float *x, float a) {\n"
    "    size_t i = get_global_id(0);\n"
    "    y[i] += a * x[i];\n"
    "}\n";

static void check(cl_int status, const char *what) {
    if (status == CL_SUCCESS) return;
    fprintf(stderr, "%s failed with %d\n", what, status);
    exit(1);
}

/* A GPU if there is one. */
static cl_device_id find_device(void) {
    cl_platform_id platforms[MAX_PLATFORMS];
    cl_device_id device;
    cl_uint count;
    check(clGetPlatformIDs(MAX_PLATFORMS, platforms, &count), "finding a platform");
    for (cl_uint i = 0; i < count && i < MAX_PLATFORMS; i++)
        if (clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_GPU, 1, &device, NULL) == CL_SUCCESS) return device;
    check(clGetDeviceIDs(platforms[0], CL_DEVICE_TYPE_ALL, 1, &device, NULL), "finding a device");
    return device;
}

int main(int argc, char **argv) {
    static float x[SIZE], y[SIZE];
    int launches = argc > 1 ? atoi(argv[1]) : 100;
    for (int i = 0; i < SIZE; i++) x[i] = i % 7;

    cl_int status;
    cl_device_id device = find_device();
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    check(status, "creating a context");
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    check(clBuildProgram(program, 1, &device, "", NULL, NULL), "building");
    cl_kernel kernel = clCreateKernel(program, "saxpy", NULL);
    cl_mem on_y = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof y, y, NULL);
    cl_mem on_x = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof x, x, NULL);

    const float a = 2;
    const size_t size = SIZE;
    clSetKernelArg(kernel, 0, sizeof on_y, &on_y);
    clSetKernelArg(kernel, 1, sizeof on_x, &on_x);
    clSetKernelArg(kernel, 2, sizeof a, &a);
    for (int i = 0; i < launches; i++)
        check(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &size, NULL, 0, NULL, NULL), "launching");
    check(clEnqueueReadBuffer(queue, on_y, CL_TRUE, 0, sizeof y, y, 0, NULL, NULL), "reading");

    int wrong = 0;
    for (int i = 0; i < SIZE; i++) wrong += y[i] != launches * a * x[i];
    printf("saxpy: the result is %s\n", wrong ? "WRONG" : "right");
    return wrong != 0;
}
