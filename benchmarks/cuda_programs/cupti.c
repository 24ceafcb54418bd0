/* Lists the kernels that a program runs in the file KERNEL_LIST, by CUPTI's activity records. The driver loads this
 * through CUDA_INJECTION64_PATH. A line holds: start and end by the monotonic clock, the launch's id, its graph's id or
 * zero, its stream, its threads and its name. */
#include <cupti.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BUFFER_BYTES = 8 << 20 };

static FILE *list;

static uint64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static void give_buffer(uint8_t **buffer, size_t *size, size_t *most_records) {
    *buffer = malloc(*size = BUFFER_BYTES);
    *most_records = 0;
}

static void take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t filled) {
    (void)context, (void)stream, (void)size;
    for (CUpti_Activity *record = NULL; cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS;) {
        if (record->kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) continue;
        const CUpti_ActivityKernel9 *k = (const void *)record; /* later versions only add to it */
        uint64_t threads = (uint64_t)k->gridX * k->gridY * k->gridZ * k->blockX * k->blockY * k->blockZ;
        fprintf(list, "%" PRIu64 " %" PRIu64 " %u %u %u %" PRIu64 " %s\n", k->start, k->end, k->correlationId,
                k->graphId, k->streamId, threads, k->name);
    }
    free(buffer);
}

static void finish(void) {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    fflush(list);
}

int InitializeInjection(void) {
    list = fopen(getenv("KERNEL_LIST"), "a");
    if (!list || cuptiActivityRegisterTimestampCallback(now_ns) ||
        cuptiActivityRegisterCallbacks(give_buffer, take_buffer) ||
        cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL))
        abort();
    return !atexit(finish);
}
