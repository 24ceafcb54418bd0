/* host.py in C. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { SOURCE = 1, SIMULATION, BOARD, PLAN, QUEUES, KERNELS, ARGUMENTS };

static void *map(const char *path, size_t *size) {
    int fd = open(path, O_RDWR);
    *size = lseek(fd, 0, SEEK_END);
    return mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

static cl_mem buffer_over(cl_context context, const char *path) {
    size_t size;
    void *memory = map(path, &size);
    return clCreateBuffer(context, CL_MEM_USE_HOST_PTR, size, memory, NULL);
}

static long microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int launch(cl_command_queue queue, cl_kernel kernel, const cl_mem buffers[2], int queue_number, int size) {
    size_t one = 1;
    clSetKernelArg(kernel, 0, sizeof *buffers, &buffers[0]);
    clSetKernelArg(kernel, 1, sizeof *buffers, &buffers[1]);
    clSetKernelArg(kernel, 2, sizeof queue_number, &queue_number);
    clSetKernelArg(kernel, 3, sizeof size, &size);
    return clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, NULL, 0, NULL, NULL) || clFlush(queue);
}

int main(int argc, char **argv) {
    cl_platform_id platform;
    cl_device_id device;
    FILE *plan = argc == ARGUMENTS ? fopen(argv[PLAN], "r") : NULL;
    if (!plan || clGetPlatformIDs(1, &platform, NULL)) return 2;
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    size_t source_size;
    const char *source = map(argv[SOURCE], &source_size);
    cl_program program = clCreateProgramWithSource(context, 1, &source, &source_size, NULL);
    if (clBuildProgram(program, 0, NULL, NULL, NULL, NULL)) return 3;

    int queue_count = atoi(argv[QUEUES]), kernel_count = atoi(argv[KERNELS]);
    cl_command_queue queues[queue_count];
    cl_mem buffers[queue_count][2];
    cl_kernel kernels[kernel_count];
    char word[32];
    for (int i = 0; i < queue_count; i++) {
        queues[i] = clCreateCommandQueue(context, device, 0, NULL);
        buffers[i][0] = buffer_over(context, argv[SIMULATION]);
        buffers[i][1] = buffer_over(context, argv[BOARD]);
    }
    for (int i = 0; i < kernel_count; i++) {
        snprintf(word, sizeof word, "kernel%d", i);
        kernels[i] = clCreateKernel(program, word, NULL);
    }

    long began_us = microseconds(CLOCK_MONOTONIC), first;
    for (int kernel, size; fscanf(plan, "%31s %ld %d %d", word, &first, &kernel, &size) == 4;) {
        if (!strcmp(word, "launch")) {
            if (launch(queues[first], kernels[kernel], buffers[first], first, size)) return 4;
        } else if (!strcmp(word, "wait")) {
            clFinish(queues[first]);
        } else if (!strcmp(word, "work")) {
            long until_us = microseconds(CLOCK_THREAD_CPUTIME_ID) + first;
            while (microseconds(CLOCK_THREAD_CPUTIME_ID) < until_us) continue;
        } else {
            long sleep_us = strcmp(word, "until") ? first : first - (microseconds(CLOCK_MONOTONIC) - began_us);
            if (sleep_us > 0) nanosleep(&(struct timespec){sleep_us / 1000000, sleep_us % 1000000 * 1000}, NULL);
        }
    }
    return 0;
}
