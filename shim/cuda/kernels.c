/* A kernel is noted when the application fetches it by name, whether or not the shim is on: drivers before CUDA 12.3
 * cannot tell a name later. Newer ones are asked about kernels that came by any other way. */
#include "images.h"
#include "tap.h"

typedef struct {
    record base;
    _Atomic uint64_t program;
} module_record; /* or a library's */

static records modules = {.size = sizeof(module_record)}, kernels = {.size = sizeof(kernel_record)};
static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;
static _Atomic unsigned epoch = 1;

/* Modules and libraries. */

static uint64_t program_of(handle module) {
    module_record *m = record_find(&modules, module);
    return m ? m->program : 0;
}

static void note_module(handle module, uint64_t program) {
    module_record *m = record_claim(&modules, module);
    if (m) m->program = program;
}

static int loaded(int status, const handle *module, const void *image) {
    if (status) return status;
    session_turns_on(); /* if not, the module still needs its id, for when the shim is turned on */
    note_module(*module, image_announce(image));
    return status;
}

static int loaded_file(int status, const handle *module, const char *path) {
    if (status) return status;
    session_turns_on();
    note_module(*module, image_announce_file(path));
    return status;
}

int on_module(cuModuleLoadData_call load, handle *module, const void *image) {
    return loaded(load(module, image), module, image);
}

int on_module_with_options(cuModuleLoadDataEx_call load, handle *module, const void *image, unsigned count,
                           void *options, void **values) {
    return loaded(load(module, image, count, options, values), module, image);
}

int on_module_file(cuModuleLoad_call load, handle *module, const char *path) {
    return loaded_file(load(module, path), module, path);
}

int on_library(cuLibraryLoadData_call load, handle *library, const void *image, OPTION_PARAMETERS) {
    return loaded(load(library, image, OPTION_ARGUMENTS), library, image);
}

int on_library_file(cuLibraryLoadFromFile_call load, handle *library, const char *path, OPTION_PARAMETERS) {
    return loaded_file(load(library, path, OPTION_ARGUMENTS), library, path);
}

int on_get_module(cuLibraryGetModule_call get, handle *module, handle library) {
    int status = get(module, library);
    if (status == CUDA_SUCCESS) note_module(*module, program_of(library));
    return status;
}

int on_unload(cuModuleUnload_call unload, handle module) {
    record_forget(record_find(&modules, module));
    int status = unload(module);
    kernels_doubt();
    return status;
}

/* Names. */

/* With the lock held. A kernel that is in use keeps its name's memory, since it keeps its name. */
static void give_name(kernel_record *k, uint64_t program, const char *name) {
    if (!k->name || strcmp(k->name, name)) {
        free(k->name);
        k->name = strdup(name);
        k->epoch = 0;
    }
    k->program = program;
    k->identity = hash_bytes(program, name, strlen(name)) | 1;
}

static int fetched(int status, const handle *f, uint64_t program, const char *name, bool is_of_library) {
    kernel_record *k = status == CUDA_SUCCESS && name ? record_claim(&kernels, *f) : NULL;
    if (!k) return status;
    pthread_mutex_lock(&changing);
    give_name(k, program, name);
    k->is_of_library = is_of_library;
    pthread_mutex_unlock(&changing);
    return status;
}

int on_get_function(cuModuleGetFunction_call get, handle *f, handle module, const char *name) {
    return fetched(get(f, module, name), f, program_of(module), name, false);
}

int on_get_kernel(cuLibraryGetKernel_call get, handle *f, handle library, const char *name) {
    return fetched(get(f, library, name), f, program_of(library), name, true);
}

int on_get_kernels_function(cuKernelGetFunction_call get, handle *f, handle kernel) {
    int status = get(f, kernel);
    const kernel_record *k = record_find(&kernels, kernel);
    return k ? fetched(status, f, k->program, k->name, false) : status;
}

/* NULL if the driver cannot tell, or it is not that sort of handle. */
static const char *ask_name(handle f, bool is_of_library, handle *module) {
    int (*get_name)(const char **, handle) = is_of_library ? driver.cuKernelGetName : driver.cuFuncGetName;
    int (*get_module)(handle *, handle) = is_of_library ? driver.cuKernelGetLibrary : driver.cuFuncGetModule;
    const char *name;
    if (get_name(&name, f)) return NULL;
    if (get_module(module, f)) *module = NULL;
    return name;
}

/* Parameters. */

static unsigned ask_parameter_sizes(handle f, bool is_of_library, unsigned char bytes[static MAX_ARGUMENTS]) {
    __auto_type ask = is_of_library ? driver.cuKernelGetParamInfo : driver.cuFuncGetParamInfo;
    unsigned count = 0;
    for (size_t offset, size; count < MAX_ARGUMENTS && !ask(f, count, &offset, &size); count++)
        bytes[count] = size == sizeof(uint32_t) || size == sizeof(uint64_t) ? size : 0;
    return count;
}

uint64_t hash_of_counts(const kernel_record *k, void **values) {
    uint64_t hash = 0;
    for (unsigned i = 0; values && i < k->parameter_count; i++) {
        uint64_t number = 0;
        if (!values[i]) continue;
        if (k->parameter_bytes[i] == sizeof(uint32_t)) memcpy(&number, values[i], sizeof(uint32_t));
        if (k->parameter_bytes[i] == sizeof(uint64_t)) memcpy(&number, values[i], sizeof(uint64_t));
        hash = mix(hash, count_magnitude(number));
    }
    return hash;
}

/* A kernel's first launch, and its first after any module has gone: its handle may have been used again, and reading
 * more parameters than it has could crash. */
__attribute__((noinline)) static const kernel_record *learn_function(handle f) {
    unsigned asked_in = epoch;
    kernel_record *k = record_claim(&kernels, f);
    if (!k) return NULL;
    handle module = NULL;
    bool is_of_library = k->is_of_library;
    const char *name = ask_name(f, is_of_library, &module);
    if (!name && (name = ask_name(f, !is_of_library, &module))) is_of_library = !is_of_library;
    unsigned char bytes[MAX_ARGUMENTS];
    unsigned count = ask_parameter_sizes(f, is_of_library, bytes);

    pthread_mutex_lock(&changing);
    if (name && (!k->name || strcmp(k->name, name))) give_name(k, program_of(module), name);
    if (!k->name) k->identity = mix(0, (uintptr_t)f) | 1;
    k->is_of_library = is_of_library;
    memcpy(k->parameter_bytes, bytes, count);
    k->parameter_count = count;
    k->epoch = asked_in;
    pthread_mutex_unlock(&changing);
    return k;
}

const kernel_record *know_function(handle f) {
    const kernel_record *k = record_find(&kernels, f);
    return k && k->epoch == epoch ? k : learn_function(f);
}

void kernels_doubt(void) { epoch++; }

void kernels_after_fork(void) { pthread_mutex_init(&changing, NULL); }
