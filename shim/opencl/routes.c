/* The three ways in: as preloaded symbols, as an OpenCL layer, and through pyopencl's imports. A call that comes by
 * several of them is seen at the first. */
#include <dlfcn.h>
#include <link.h>

#include "opencl.h"

enum { MAX_LAYERS = 2, MAX_DISPATCH = 512, CLFREQ_CONTROL = 0x7C1F };

static opencl loader, below_layer[MAX_LAYERS];
static pthread_once_t loader_found = PTHREAD_ONCE_INIT;

static void forget(bool is_new_governor) {
    programs_forget(is_new_governor);
    objects_forget();
}

static void after_fork(void) {
    gates_after_fork();
    objects_after_fork();
}

static session_tap tap = {.api = API_OPENCL, .forget = forget, .after_fork = after_fork};
__attribute__((constructor)) static void join_session(void) { session_add_tap(&tap); }

#define AS_PLACE(place, result, name, parameters, arguments) PLACE_##name = place,
enum { HOOKED(AS_PLACE) CALLED(AS_PLACE) };

/* Retaining and releasing start no governor: a forked child does them as it exits. */
static inline bool is_on_for(int place) {
    if (!tap_is_wanted(&tap)) return false;
    switch (place) {
        case PLACE_clRetainCommandQueue:
        case PLACE_clRetainKernel:
        case PLACE_clReleaseCommandQueue:
        case PLACE_clReleaseContext:
        case PLACE_clReleaseDevice:
        case PLACE_clReleaseKernel:
        case PLACE_clReleaseMemObject:
        case PLACE_clReleaseProgram:
        case PLACE_clReleaseSampler:
            return session_is_on();
        default:
            return session_turns_on();
    }
}

/* The body of every intercepted call: to its hook, or straight on to `next`. */
#define FAILURE_int CL_INVALID_OPERATION
#define FAILURE_handle NULL
#define ROUTE(next, place, result, name, arguments) \
    if (!(next).name) return FAILURE_##result; \
    if (is_inside_shim() || !is_on_for(place)) return (next).name arguments; \
    enter_shim(); \
    result answer = on_##name PREPEND(&(next), arguments); \
    leave_shim(); \
    return answer;

/* Preloaded symbols. */

static int note_loader(struct dl_phdr_info *object, size_t size, void *names) {
    const char *file = strrchr(object->dlpi_name, '/');
    (void)size;
    if (file && (!strncmp(file, "/libOpenCL", 10) || !strcmp(file, "/libclfreq-loader.so")))
        text_add(names, object->dlpi_name, strlen(object->dlpi_name) + 1);
    return 0;
}

/* A loader that came with a Python wheel, or by dlopen, is out of RTLD_NEXT's sight. */
static void find_loader(void) {
    void *library = RTLD_NEXT;
    text names = {0};
    dl_iterate_phdr(note_loader, &names);
    text_add(&names, "libOpenCL.so.1", sizeof "libOpenCL.so.1");
    for (size_t at = 0; !names.broken && at < names.length; at += strlen(names.bytes + at) + 1) {
        void *probe = library ? dlsym(library, "clSetKernelArg") : NULL;
        if (probe && !is_ours(probe)) break;
        library = dlopen(names.bytes + at, RTLD_LAZY);
    }
    free(names.bytes);
#define FROM_LIBRARY(place, result, name, parameters, arguments) \
    if (library && is_ours(loader.name = dlsym(library, #name))) loader.name = NULL;
    HOOKED(FROM_LIBRARY)
    CALLED(FROM_LIBRARY)
    dlerror(); /* the application must not find our failed look-ups there */
}

#define AS_EXPORT(place, result, name, parameters, arguments) \
    static result through_loader_##name parameters { \
        pthread_once(&loader_found, find_loader); \
        ROUTE(loader, place, result, name, arguments) \
    } \
    EXPORT result name parameters __attribute__((alias("through_loader_" #name)));
HOOKED(AS_EXPORT)

/* The layer. A process can hold two loaders, such as a wheel's and the system's, and each initialises it. */

#define AS_LAYERS(place, result, name, parameters, arguments) \
    static result layer0_##name parameters { ROUTE(below_layer[0], place, result, name, arguments) } \
    static result layer1_##name parameters { ROUTE(below_layer[1], place, result, name, arguments) }
HOOKED(AS_LAYERS)

EXPORT int clInitLayer(unsigned count, void *const *target, unsigned *count_out, void *const **dispatch_out) {
    static void *dispatch[MAX_LAYERS + 1][MAX_DISPATCH];
    static void *const *targets[MAX_LAYERS];
    if (!target || !count_out || !dispatch_out) return CL_INVALID_VALUE;
    unsigned layer = 0;
    while (layer < MAX_LAYERS && targets[layer] && targets[layer] != target) layer++;
    if (count > MAX_DISPATCH) count = MAX_DISPATCH;
    memcpy(dispatch[layer], target, count * sizeof *target);
    *count_out = count;
    *dispatch_out = dispatch[layer];
    bool is_too_old = count <= PLACE_clEnqueueMarkerWithWaitList;
    if (layer == MAX_LAYERS || is_too_old) return CL_SUCCESS; /* it passes everything on */
    targets[layer] = target;
#define FROM_TARGET(place, result, name, parameters, arguments) \
    below_layer[layer].name = place < count ? target[place] : NULL;
#define INTO_DISPATCH(place, result, name, parameters, arguments) \
    dispatch[layer][place] = layer ? layer1_##name : layer0_##name;
    HOOKED(FROM_TARGET)
    CALLED(FROM_TARGET)
    HOOKED(INTO_DISPATCH)
    return CL_SUCCESS;
}

EXPORT int clInitLayerWithProperties(unsigned count, void *const *target, unsigned *count_out,
                                     void *const **dispatch_out, const void *properties) {
    (void)properties;
    return clInitLayer(count, target, count_out, dispatch_out);
}

/* The drivers are about to be unloaded, so the watcher must stop calling them. */
EXPORT int clDeinitLayer(void) {
    session_end(false);
    return CL_SUCCESS;
}

/* pyopencl's imports. */

static void *hook_for(const char *wanted) {
#define HOOK_BY_NAME(place, result, name, parameters, arguments) \
    if (!strcmp(wanted, #name)) return through_loader_##name;
    HOOKED(HOOK_BY_NAME)
    return NULL;
}

static void *original_for(const char *wanted) {
#define ORIGINAL_BY_NAME(place, result, name, parameters, arguments) \
    if (!strcmp(wanted, #name)) return loader.name;
    HOOKED(ORIGINAL_BY_NAME)
    return NULL;
}

static int attach(const char *library, bool hooked) {
    pthread_once(&loader_found, find_loader);
    return loader.clSetKernelArg ? redirect_imports(library, hooked ? hook_for : original_for) : 0;
}

static void adopt(handle program, const char *source, size_t length, const char *options) {
    if (!loader.clGetProgramInfo || !tap_is_wanted(&tap) || !session_turns_on()) return;
    enter_shim();
    adopt_source(&loader, program, source, length, options);
    leave_shim();
}

static int answer_with(const void *answer, size_t length, size_t room, void *value, size_t *needed) {
    if (value && room < length) return CL_INVALID_VALUE;
    if (value) memcpy(value, answer, length);
    if (needed) *needed = length;
    return CL_SUCCESS;
}

/* clfreq/taps/shim.py asks for CLFREQ_CONTROL, since the library exports no name of its own. */
EXPORT int clGetLayerInfo(unsigned what, size_t size, void *value, size_t *needed) {
    static const unsigned version = 100;
    static void *const controls[] = {session_configure, session_pause,  session_ask, session_end, attach, adopt,
                                     say_nothing_more,  session_attach, session_arm};
    if (what == CL_LAYER_API_VERSION) return answer_with(&version, sizeof version, size, value, needed);
    if (what == CL_LAYER_NAME) return answer_with("clfreq", sizeof "clfreq", size, value, needed);
    size_t known = size < sizeof controls ? size : sizeof controls; /* an earlier release asks for fewer */
    if (what == CLFREQ_CONTROL) return answer_with(controls, known, size, value, needed);
    return CL_INVALID_VALUE;
}
