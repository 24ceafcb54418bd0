/* The ways in, which all end at the same entries. Once the driver is found, its own symbols are pointed at them, so
 * that a call is seen even if it comes through another library's wrapper. It is looked for at a call of a preloaded
 * symbol, at a look-up by dlsym, and by clfreq.install(). cuGetProcAddress hands out entries too. */
#include <dlfcn.h>

#include "tap.h"

static tap_attachment attach(void);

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

/* The entries. A thread is inside the shim if an OpenCL call has led here. */

#define DEFINE_ENTRY(name, parameters, arguments, hook_call) \
    static int entry_##name parameters { \
        return is_inside_shim() || !tap_is_wanted(&tap) ? driver.name arguments : hook_call; \
    }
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

static void *entry_named(const char *name) {
    const route *r = route_named(name);
    return r && *r->original ? r->entry : NULL;
}

/* The driver's symbols stay redirected for good, since a runtime keeps what it has looked up. */
static _Atomic bool is_redirected;

static bool get_in(void *function) {
    if (!driver_find(function)) return false;
    if (!is_redirected && tap_is_wanted(&tap)) is_redirected = redirect_exports(driver_library, entry_named);
    return true;
}

/* Where the system forbids that redirection, this still leads to the entries. */
static void *in_place_of(void *function, const route *r) {
    bool is_drivers = get_in(function) && function == *r->original;
    return is_drivers && tap_is_wanted(&tap) ? r->entry : function;
}

/* Preloaded symbols. A driver that came with a library opened by dlopen is out of RTLD_NEXT's sight. */

static void *next_named(const char *name) {
    void *next = next_dlsym(RTLD_NEXT, name);
    next = in_place_of(next, route_named(name)) ?: entry_named(name);
    dlerror(); /* the application must not find our failed look-ups there */
    return next;
}

#define AS_EXPORT(name, base, version, hook, parameters, arguments) \
    EXPORT int name parameters { \
        static _Atomic(name##_call) next; \
        name##_call call = next ?: (name##_call)next_named(#name); \
        if (!next && driver_library) next = call; \
        return call ? call arguments : CUDA_ERROR_NOT_FOUND; \
    }
HOOKED(AS_EXPORT)

/* dlsym. */

bool is_hooked_name(const char *name) { return route_named(name); }

void *look_up_in_cuda(void *library, const char *name) {
    void *found = next_dlsym(library, name);
    if (!found) return NULL;
    bool is_only_ours = is_ours(found) && !(get_in(NULL) && entry_named(name));
    if (is_only_ours) return next_dlsym(RTLD_NEXT, name); /* which leaves the error that there would have been */
    if (!is_ours(found)) found = in_place_of(found, route_named(name));
    dlerror();
    return found;
}

/* cuGetProcAddress. A name has a function for each version of its signature, and a newer driver may have added one. So
 * an entry stands in only for the very function that the driver gives for a version that the shim knows. */

static void *function_for(const route *r) {
    bool is_per_thread = strstr(r->name, "_ptsz");
    uint64_t flags = is_per_thread ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : CU_GET_PROC_ADDRESS_LEGACY_STREAM;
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

/* clfreq.install(). */

static bool is_preloaded(void) {
    void *program = dlopen(NULL, RTLD_LAZY);
    bool is_there = program && is_ours(next_dlsym(program, "cuLaunchKernel"));
    if (program) dlclose(program);
    return is_there;
}

static bool has_started(void) { return driver.cuCtxGetCurrent(&(handle){NULL}) != CUDA_ERROR_NOT_INITIALIZED; }

static tap_attachment attach_to_driver(void) {
    bool was_loaded = driver_find(NULL);
    if (was_loaded && has_started()) return TAP_TOO_LATE;
    void *opened = dlopen(DRIVER_FILE, RTLD_NOW);
    bool is_there = get_in(NULL);
    if (opened) dlclose(opened);
    if (!is_there) return TAP_READY; /* with nothing to do */
    if (!is_redirected) return TAP_FORBIDDEN;
    if (was_loaded) redirect_all_imports(driver_library, entry_named);
    return TAP_READY;
}

static tap_attachment attach(void) {
    tap_attachment result = is_redirected || is_preloaded() ? TAP_READY : attach_to_driver();
    dlerror();
    return result;
}
