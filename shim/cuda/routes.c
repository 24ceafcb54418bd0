/* The four ways in: as preloaded symbols, from dlsym, from cuGetProcAddress, and through the driver's own symbols,
 * which clfreq.install() redirects. All give the same entries. */
#include <dlfcn.h>

#include "tap.h"

static bool attach(void);

static void forget(bool is_new_governor) {
    if (!is_new_governor) return; /* the hooks keep track of handles even while the shim is off */
    contexts_forget_devices();
    streams_forget();
}

static void after_fork(void) {
    kernels_after_fork();
    contexts_after_fork();
    streams_after_fork();
}

static session_tap tap = {.api = API_CUDA, .forget = forget, .after_fork = after_fork, .attach = attach};
__attribute__((constructor)) static void join_session(void) { session_add_tap(&tap); }

/* The entries, which are also the preloaded symbols. A thread is inside the shim if an OpenCL call has led here. */

#define DEFINE_ENTRY(name, parameters, arguments, hook_call) \
    static int entry_##name parameters { \
        if (!(driver_is_known || driver_find()) || !driver.name) return CUDA_ERROR_NOT_FOUND; \
        if (!driver_is_complete || is_inside_shim() || !tap_is_wanted(&tap)) return driver.name arguments; \
        return hook_call; \
    } \
    EXPORT int name parameters __attribute__((alias("entry_" #name)));
#define AS_ENTRY(name, base, version, hook, parameters, arguments) \
    DEFINE_ENTRY(name, parameters, arguments, hook(driver.name, UNPACK arguments))
#define AS_LEGACY_ENTRY(name, base, version, hook, parameters, arguments) \
    DEFINE_ENTRY(name, parameters, arguments, hook(driver.name, CU_STREAM_LEGACY, UNPACK arguments))
#define AS_PER_THREAD_ENTRY(name, base, version, hook, parameters, arguments) \
    DEFINE_ENTRY(name, parameters, arguments, hook(driver.name, CU_STREAM_PER_THREAD, UNPACK arguments))
LAUNCHES(AS_LEGACY_ENTRY, )
LAUNCHES(AS_PER_THREAD_ENTRY, _ptsz)
ALL_BUT_LAUNCHES(AS_ENTRY)

typedef struct {
    const char *name, *base;
    int version;
    void *entry, *const *original;
} route;

#define AS_ROUTE(name, base, version, hook, parameters, arguments) \
    {#name, #base, version, entry_##name, (void *const *)&driver.name},
static const route routes[] = {HOOKED(AS_ROUTE)};
#define EACH_ROUTE(r) for (const route *r = routes; r < routes + sizeof routes / sizeof *routes; r++)

static const route *route_named(const char *name) {
    if (name[0] != 'c' || name[1] != 'u') return NULL;
    EACH_ROUTE(r) {
        if (!strcmp(r->name, name)) return r;
    }
    return NULL;
}

/* dlsym. */

bool is_hooked_name(const char *name) { return route_named(name); }

void *look_up_in_cuda(void *library, const char *name) {
    const route *r = route_named(name);
    void *found = next_dlsym(library, name);
    if (!found) return NULL;
    if (is_ours(found)) /* without the shim, it would have been the driver's or an error */
        return driver_find() && *r->original ? found : next_dlsym(RTLD_NEXT, name);
    bool is_drivers = tap_is_wanted(&tap) && driver_find_around(found) && found == *r->original;
    return is_drivers ? r->entry : found;
}

/* cuGetProcAddress. A name has a function for each version of its signature, and a newer driver may have added one. So
 * an entry stands in only for the very function that the driver gives for a version that the shim knows. */

static void *function_for(const route *r) {
    uint64_t flags =
        strstr(r->name, "_ptsz") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
    void *found = NULL;
    int status = driver.cuGetProcAddress_v2 ? driver.cuGetProcAddress_v2(r->base, &found, r->version, flags, &(int){0})
                                            : driver.cuGetProcAddress(r->base, &found, r->version, flags);
    return status ? NULL : found;
}

static int looked_up(int status, const char *name, void **found) {
    if (status || !name || !found || !*found) return status;
    EACH_ROUTE(r) {
        if (!*r->original || strcmp(r->base, name)) continue;
        if (*found == *r->original || *found == function_for(r)) {
            *found = r->entry;
            break;
        }
    }
    return status;
}

int on_look_up(cuGetProcAddress_call look_up, const char *name, void **found, int version, uint64_t flags) {
    return looked_up(look_up(name, found, version, flags), name, found);
}

int on_look_up_with_status(cuGetProcAddress_v2_call look_up, const char *name, void **found, int version,
                           uint64_t flags, void *status) {
    return looked_up(look_up(name, found, version, flags, status), name, found);
}

/* clfreq.install(). The entries stay for good, since a runtime keeps what it has looked up. */

static void *entry_named(const char *name) {
    const route *r = route_named(name);
    return r && *r->original ? r->entry : NULL;
}

static bool is_preloaded(void) {
    void *program = dlopen(NULL, RTLD_LAZY);
    bool is_first = program && is_ours(next_dlsym(program, "dlsym"));
    if (program) dlclose(program);
    return is_first;
}

static bool has_started(void) { return driver.cuCtxGetCurrent(&(handle){NULL}) != CUDA_ERROR_NOT_INITIALIZED; }

static bool attach(void) {
    static bool is_attached;
    if (is_attached || is_preloaded()) return true;
    void *loaded = dlopen(DRIVER_FILE, RTLD_LAZY | RTLD_NOLOAD), *library = loaded ?: dlopen(DRIVER_FILE, RTLD_NOW);
    if (!library || !driver_find() || !driver_is_complete) {
        dlerror();
        return true;
    }
    if (loaded && has_started()) return false;
    is_attached = redirect_exports(library, entry_named);
    if (loaded) redirect_all_imports(library, entry_named);
    dlerror();
    return is_attached;
}
