#include <dlfcn.h>

#include "tap.h"

cuda driver;
_Atomic bool driver_is_known;
bool driver_is_complete;

static void *function_of(void *library, const char *name) {
    void *found = next_dlsym(library, name);
    return is_ours(found) ? NULL : found;
}

static void *original_named(const char *wanted) {
    if (wanted[0] != 'c' || wanted[1] != 'u') return NULL;
#define ORIGINAL_BY_NAME(name, base, version, hook, parameters, arguments) \
    if (!strcmp(wanted, #name)) return driver.name;
    HOOKED(ORIGINAL_BY_NAME)
    return NULL;
}

/* A driver that calls its own functions by name would come back to the shim, and a launch would count twice. */
static void bind_to_itself(void) {
    Dl_info around;
    if (driver.cuLaunchKernel && dladdr(driver.cuLaunchKernel, &around))
        redirect_imports(around.dli_fname, original_named);
}

/* No lock is held through the look-ups: a constructor that calls CUDA holds the dynamic loader's own. */
static bool adopt(void *library) {
    static pthread_mutex_t adopting = PTHREAD_MUTEX_INITIALIZER;
    if (!function_of(library, "cuInit")) return false;
    cuda found;
    bool is_complete = true;
#define FIND_HOOKED(name, base, version, hook, parameters, arguments) found.name = function_of(library, #name);
#define FIND_CALLED(name, parameters) is_complete &= (found.name = function_of(library, #name)) != NULL;
#define FIND_IF_THERE(name, parameters) found.name = function_of(library, #name);
    HOOKED(FIND_HOOKED)
    CALLED(FIND_CALLED)
    CALLED_IF_THERE(FIND_IF_THERE)
    pthread_mutex_lock(&adopting);
    if (!driver_is_known) {
        driver = found;
        driver_is_complete = is_complete;
        driver_is_known = true;
    }
    pthread_mutex_unlock(&adopting);
    bind_to_itself();
    return true;
}

static bool adopt_loaded(const char *path) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library && adopt(library)) return true;
    if (library) dlclose(library);
    return false;
}

/* A driver that came by dlopen, or with a library that did, is out of RTLD_NEXT's sight. */
bool driver_find(void) {
    if (driver_is_known) return true;
    bool is_found = adopt(RTLD_NEXT) || adopt_loaded(DRIVER_FILE);
    dlerror(); /* the application must not find our failed look-ups there */
    return is_found;
}

bool driver_find_around(void *function) {
    Dl_info around;
    if (driver_is_known) return true;
    bool is_found = dladdr(function, &around) && adopt_loaded(around.dli_fname);
    dlerror();
    return is_found;
}
