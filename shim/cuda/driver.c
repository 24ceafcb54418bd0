#include <dlfcn.h>

#include "tap.h"

cuda driver;
void *_Atomic driver_library;

static int absent(void) { return CUDA_ERROR_NOT_FOUND; }

static void *function_of(void *library, const char *name) {
    void *found = next_dlsym(library, name);
    return is_ours(found) ? NULL : found;
}

/* The toolkit's stub has every function, and each is an error. A program may close it and go on to the real one. */
static bool is_a_driver(void *library) {
    int (*get_version)(int *) = function_of(library, "cuDriverGetVersion");
    return function_of(library, "cuInit") && function_of(library, "cuDeviceGet") && !(get_version && get_version(&(int){0}));
}

static void *original_named(const char *wanted) {
    if (wanted[0] != 'c' || wanted[1] != 'u') return NULL;
#define ORIGINAL_BY_NAME(name, base, version, hook, parameters, arguments) \
    if (!strcmp(wanted, #name)) return driver.name;
    HOOKED(ORIGINAL_BY_NAME)
    return NULL;
}

/* No lock is held through the look-ups: a constructor that calls CUDA holds the dynamic loader's own. */
static void adopt(const char *path) {
    static pthread_mutex_t adopting = PTHREAD_MUTEX_INITIALIZER;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    if (!is_a_driver(library)) {
        dlclose(library);
        return;
    }
    cuda found;
#define FIND_HOOKED(name, base, version, hook, parameters, arguments) found.name = function_of(library, #name);
#define FIND_CALLED(name, parameters) found.name = function_of(library, #name) ?: (void *)absent;
    HOOKED(FIND_HOOKED)
    CALLED(FIND_CALLED)
    pthread_mutex_lock(&adopting);
    if (!driver_library) {
        driver = found;
        driver_library = library;
    }
    pthread_mutex_unlock(&adopting);

    /* A driver that calls its own functions by name would come back to the shim, and a launch would count twice. */
    if (driver_library == library) redirect_imports(path, original_named);
}

bool driver_find(void *function) {
    Dl_info around;
    if (!driver_library) adopt(DRIVER_FILE);
    if (!driver_library && function && dladdr(function, &around)) adopt(around.dli_fname);
    return driver_library;
}
