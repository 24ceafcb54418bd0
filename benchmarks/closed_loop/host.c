/* host.py in C. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static void *map(const char *path, int shared, size_t *size) {
    int fd = open(path, shared ? O_RDWR : O_RDONLY);
    *size = lseek(fd, 0, SEEK_END);
    return mmap(NULL, *size, PROT_READ | PROT_WRITE, shared ? MAP_SHARED : MAP_PRIVATE, fd, 0);
}

int main(int argc, char **argv) {
    cl_platform_id platform;
    cl_device_id device;
    if (argc != 6 || clGetPlatformIDs(1, &platform, NULL)) return 2;
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    size_t size, one = 1;
    const char *source = map(argv[1], 0, &size);
    cl_program program = clCreateProgramWithSource(context, 1, &source, &size, NULL);
    if (clBuildProgram(program, 0, NULL, NULL, NULL, NULL)) return 3;
    double totals[2] = {0};
    int draw_word = atoi(argv[3]);
    void *memory = map(argv[2], 1, &size);
    cl_mem gpu = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, size, memory, NULL);
    memory = map(argv[4], 0, &size);
    cl_mem tables = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, size, memory, NULL);
    cl_mem sums = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof totals, totals, NULL);
    cl_kernel kernels[] = {clCreateKernel(program, "first", NULL), clCreateKernel(program, "second", NULL)};
    for (const char *which = argv[5]; *which; which++) {
        cl_kernel kernel = kernels[*which == '1'];
        clSetKernelArg(kernel, 0, sizeof gpu, &gpu);
        clSetKernelArg(kernel, 1, sizeof draw_word, &draw_word);
        clSetKernelArg(kernel, 2, sizeof tables, &tables);
        clSetKernelArg(kernel, 3, sizeof sums, &sums);
        if (clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, NULL, 0, NULL, NULL)) return 4;
    }
    clEnqueueReadBuffer(queue, sums, CL_TRUE, 0, sizeof totals, totals, 0, NULL, NULL);
    printf("%f %f\n", totals[0], totals[1]);
    return 0;
}
