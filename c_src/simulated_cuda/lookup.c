/* cuGetProcAddress, which works before cuInit. */
#include "driver.h"

typedef struct {
    const char *name, *suffix;
    int since;
    void *address;
} function;

#define LISTED(name, suffix, since, ...) {#name, #suffix, since, name##suffix},
static const function FUNCTIONS[] = {FUNCTIONS_UP_TO_11_4(LISTED) FUNCTIONS_UP_TO_13_0(LISTED)
                                         FUNCTIONS_OF_THE_FUTURE(LISTED)};

static bool is_per_thread(const function *f) { return strstr(f->suffix, "_pt"); }

static bool is_better(const function *f, const function *best) {
    if (!best) return true;
    return is_per_thread(f) == is_per_thread(best) ? f->since > best->since : is_per_thread(f);
}

CUresult cuGetProcAddress_v2(const char *name, void **address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    REQUIRE(name && address && version <= DRIVER_VERSION && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    const function *best = NULL;
    CUdriverProcAddressQueryResult why_not = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    for (const function *f = FUNCTIONS; f < FUNCTIONS + sizeof FUNCTIONS / sizeof *f; f++) {
        if (f->since > DRIVER_VERSION || strcmp(f->name, name)) continue;
        if (is_per_thread(f) && flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) continue;
        why_not = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        if (f->since <= version && is_better(f, best)) best = f;
    }
    *address = best ? best->address : NULL;
    if (status) *status = best ? CU_GET_PROC_ADDRESS_SUCCESS : why_not;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags) {
    TRY(cuGetProcAddress_v2(name, address, version, flags, NULL));
    return *address ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
