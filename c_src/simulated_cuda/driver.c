/* The driver's life in a process, and its lock. */
#include "driver.h"

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static CUresult state = CUDA_ERROR_NOT_INITIALIZED;
static bool is_forked; /* from a process that had initialised CUDA: it can never use it, and the lock may be held */

CUresult enter_driver(void) {
    if (is_forked) return CUDA_ERROR_NOT_INITIALIZED;
    pthread_mutex_lock(&driver_lock);
    CUresult result = state;
    if (result)
        pthread_mutex_unlock(&driver_lock);
    else
        run_devices();
    return result;
}

void leave_driver(const CUresult *entered) {
    if (!*entered) pthread_mutex_unlock(&driver_lock);
}

void sleep_unlocked(double seconds) {
    pthread_mutex_unlock(&driver_lock);
    usleep((useconds_t)(1e6 * seconds));
    pthread_mutex_lock(&driver_lock);
    run_devices();
}

unsigned this_thread(void) {
    static unsigned count;
    static _Thread_local unsigned number;
    if (!number) number = ++count;
    return number;
}

void misuse(const char *what) {
    fprintf(stderr, "simulated CUDA: %s\n", what);
    abort();
}

void *zeroed(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) misuse("out of memory");
    return memory;
}

static void after_fork(void) {
    is_forked = true;
    close(gpus_fd); /* or the parent's lock on it could outlive the parent */
}

static void shut_down(void) {
    if (is_forked) return;
    pthread_mutex_lock(&driver_lock);
    state = CUDA_ERROR_DEINITIALIZED;
    pthread_mutex_unlock(&driver_lock);
}

static CUresult start(void) {
    if (state != CUDA_ERROR_NOT_INITIALIZED) return state;
    TRY(find_devices());
    read_curves();
    start_reporting_loads();
    pthread_atfork(NULL, NULL, after_fork);
    atexit(shut_down);
    return state = CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(!flags);
    if (is_forked) return CUDA_ERROR_NOT_INITIALIZED;
    pthread_mutex_lock(&driver_lock);
    CUresult result = start();
    pthread_mutex_unlock(&driver_lock);
    return result;
}

CUresult cuDriverGetVersion(int *version) {
    REQUIRE(version);
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}
