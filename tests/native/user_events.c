/* Stands between the shim and the loader, and reports a release that comes while a user event is unset. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static atomic_int unset;

void *clCreateUserEvent(void *context, int *error) {
    unset++;
    return NEXT(clCreateUserEvent)(context, error);
}

int clSetUserEventStatus(void *event, int status) {
    unset--;
    return NEXT(clSetUserEventStatus)(event, status);
}

#define CHECK(name) \
    int name(void *object) { \
        if (unset) fprintf(stderr, #name " with %d unset\n", unset); \
        return NEXT(name)(object); \
    }
CHECK(clReleaseCommandQueue)
CHECK(clReleaseContext)
CHECK(clReleaseDevice)
CHECK(clReleaseKernel)
CHECK(clReleaseMemObject)
CHECK(clReleaseProgram)
CHECK(clReleaseSampler)
