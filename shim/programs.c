/* Tells the governor about devices and programs. The driver is asked for a source only after it has accepted it. */
#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

#include "shim.h"

typedef struct {
    record base;
    _Atomic uint64_t id;      /* zero until the governor has been told */
    _Atomic uint64_t content; /* the hash of the source, or of the binary */
    _Atomic unsigned epoch;
    _Atomic bool from_binary; /* created so, and not yet built */
} program_record;

typedef struct {
    record base;
    _Atomic uint64_t id;
} device_record;

static records programs = {.size = sizeof(program_record)}, devices = {.size = sizeof(device_record)};
static _Atomic unsigned epoch, builds;

/* A whole answer, with a zero after it, for the caller to free. An empty one where the driver has none. */
static char *fetch(int(*query) INFO_PARAMETERS, handle object, unsigned what, size_t *length) {
    size_t size = 0;
    if (query(object, what, 0, NULL, &size)) size = 0;
    char *answer = calloc(size + 1, 1);
    if (answer && size && query(object, what, size, answer, NULL)) answer[size = 0] = 0;
    if (length) *length = answer ? size : 0;
    return answer;
}

static void add_address(const opencl *cl, handle device, const char *extensions, text *message) {
    unsigned char uuid[16];
    unsigned pci[4] = {0};
    if (strstr(extensions, "cl_khr_device_uuid") && !cl->clGetDeviceInfo(device, CL_DEVICE_UUID, 16, uuid, NULL)) {
        text_print(message, ",\"uuid\":\"");
        for (int i = 0; i < 16; i++) text_print(message, "%02x", uuid[i]);
        text_print(message, "\"");
    }
    bool known = strstr(extensions, "cl_khr_pci_bus_info") &&
                 !cl->clGetDeviceInfo(device, CL_DEVICE_PCI_BUS_INFO, 16, pci, NULL);
    if (!known && strstr(extensions, "cl_nv_device_attribute_query")) {
        cl->clGetDeviceInfo(device, CL_DEVICE_PCI_DOMAIN_NV, 4, &pci[0], NULL);
        known = !cl->clGetDeviceInfo(device, CL_DEVICE_PCI_BUS_NV, 4, &pci[1], NULL) &&
                !cl->clGetDeviceInfo(device, CL_DEVICE_PCI_SLOT_NV, 4, &pci[2], NULL);
        pci[2] >>= 3; /* the slot's low bits are the function */
    }
    if (known) text_print(message, ",\"pci\":\"%04x:%02x:%02x\"", pci[0], pci[1], pci[2]);
}

uint64_t describe_device(const opencl *cl, handle device) {
    device_record *r = record_claim(&devices, device);
    if (!r || r->id) return r ? r->id : 0;
    handle platform = NULL, siblings[64];
    unsigned count = 0, index = 0;
    if (!cl->clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL))
        cl->clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 64, siblings, &count);
    while (index < count && index < 64 && siblings[index] != device) index++;
    char *name = fetch(cl->clGetDeviceInfo, device, CL_DEVICE_NAME, NULL);
    char *extensions = fetch(cl->clGetDeviceInfo, device, CL_DEVICE_EXTENSIONS, NULL);
    text message = {0};
    text_print(&message, "{\"op\":\"device\",\"id\":%" PRIuPTR ",\"index\":%u,\"name\":", (uintptr_t)device, index);
    text_quote(&message, name);
    text_print(&message, ",\"extensions\":");
    text_quote(&message, extensions);
    add_address(cl, device, extensions ? extensions : "", &message);
    text_print(&message, "}");
    link_send(&message, NULL, 0, true);
    free(name);
    free(extensions);
    return r->id = (uintptr_t)device;
}

static handle first_device(const opencl *cl, handle program, unsigned count, const handle *listed) {
    if (count && listed) return listed[0];
    size_t size;
    char *all = fetch(cl->clGetProgramInfo, program, CL_PROGRAM_DEVICES, &size);
    handle first = NULL;
    if (size >= sizeof first) memcpy(&first, all, sizeof first);
    free(all);
    return first;
}

static void remember(handle program, uint64_t id, uint64_t content) {
    program_record *r = record_claim(&programs, program);
    if (r) {
        r->content = content;
        r->epoch = epoch;
        r->from_binary = false;
        r->id = id;
    }
}

/* Finishes a message that has begun with "op". The same text can be a new program if it includes a file. */
static uint64_t send_source(text *message, const char *source, size_t length) {
    uint64_t id = hash_bytes(hash_bytes(0, message->bytes, message->broken ? 0 : message->length), source, length);
    id = mix(id, memmem(source, length, "include", 7) ? ++builds : 0) | 1;
    bool fits = length <= MAX_SOURCE_BYTES;
    text_print(message, ",\"id\":%" PRIu64 ",\"too_large\":%d,\"bytes\":%zu}", id, !fits, fits ? length : 0);
    link_send(message, source, fits ? length : 0, true);
    return id;
}

static text begin_unit(const opencl *cl, const char *op, handle device, const char *options) {
    char folder[PATH_MAX];
    text message = {0};
    text_print(&message, "{\"op\":\"%s\",\"device\":%" PRIu64 ",\"options\":", op, describe_device(cl, device));
    text_quote(&message, options);
    text_print(&message, ",\"folder\":");
    text_quote(&message, getcwd(folder, sizeof folder));
    return message;
}

static uint64_t send_program(const opencl *cl, text *message, handle program) {
    char *source = fetch(cl->clGetProgramInfo, program, CL_PROGRAM_SOURCE, NULL);
    size_t length = source ? strlen(source) : 0;
    uint64_t id = send_source(message, source ? source : "", length);
    remember(program, id, hash_bytes(0, source, length));
    free(source);
    return id;
}

/* Included files may be gone soon after a build, so where the launch will wait for the analysis, the build does. */
static void await_analysis(void) {
    if (session_settings()->gated) link_ask("analysed");
}

int on_clBuildProgram(const opencl *cl, handle program, unsigned count, const handle *listed, const char *options,
                      build_callback done, void *data) {
    int status = cl->clBuildProgram(program, count, listed, options, done, data);
    if (status) return status;
    program_record *r = record_find(&programs, program);
    size_t source_bytes = 0;
    cl->clGetProgramInfo(program, CL_PROGRAM_SOURCE, 0, NULL, &source_bytes);
    if (source_bytes > 1 || !r || !r->from_binary) {
        text message = begin_unit(cl, "build", first_device(cl, program, count, listed), options);
        send_program(cl, &message, program);
    }
    await_analysis();
    return status;
}

int on_clCompileProgram(const opencl *cl, handle program, unsigned count, const handle *listed, const char *options,
                        unsigned header_count, const handle *headers, const char **names, build_callback done,
                        void *data) {
    int status = cl->clCompileProgram(program, count, listed, options, header_count, headers, names, done, data);
    if (status) return status;
    text message = begin_unit(cl, "compile", first_device(cl, program, count, listed), options);
    text_print(&message, ",\"headers\":{");
    for (unsigned i = 0; i < header_count; i++) {
        char *header = fetch(cl->clGetProgramInfo, headers[i], CL_PROGRAM_SOURCE, NULL);
        text_add(&message, ",", i > 0);
        text_quote(&message, names[i]);
        text_add(&message, ":", 1);
        text_quote(&message, header);
        free(header);
    }
    text_add(&message, "}", 1);
    send_program(cl, &message, program);
    return status;
}

handle on_clLinkProgram(const opencl *cl, handle context, unsigned count, const handle *listed, const char *options,
                        unsigned unit_count, const handle *units, build_callback done, void *data, int *error) {
    int own_error, *status = error ? error : &own_error;
    handle program = cl->clLinkProgram(context, count, listed, options, unit_count, units, done, data, status);
    if (!program || *status) return program;
    text message = {0};
    text_print(&message, "{\"op\":\"link\",\"units\":[");
    for (unsigned i = 0; i < unit_count; i++) {
        program_record *unit = record_find(&programs, units[i]);
        text_print(&message, "%s%" PRIu64, i ? "," : "", unit ? unit->id : 0);
    }
    text_print(&message, "],\"library\":%d", options && strstr(options, "-create-library"));
    remember(program, send_source(&message, "", 0), hash_bytes(0, "", 0));
    await_analysis();
    return program;
}

/* NVIDIA's binaries are PTX text, which can be counted. Of any other, the governor needs the hash alone. */
handle on_clCreateProgramWithBinary(const opencl *cl, handle context, unsigned count, const handle *listed,
                                    const size_t *sizes, const unsigned char **binaries, int *statuses, int *error) {
    handle program = cl->clCreateProgramWithBinary(context, count, listed, sizes, binaries, statuses, error);
    if (!program) return program;
    bool is_ptx = memmem(binaries[0], sizes[0] < 4096 ? sizes[0] : 4096, ".target sm_", 11);
    text message = {0};
    text_print(&message, "{\"op\":\"binary\",\"hash\":\"%016" PRIx64 "-%zu\"", hash_bytes(0, binaries[0], sizes[0]),
               sizes[0]);
    remember(program, send_source(&message, (const char *)binaries[0], is_ptx ? sizes[0] : 0), hash_bytes(0, "", 0));
    program_record *r = record_find(&programs, program);
    if (r) r->from_binary = true;
    return program;
}

/* A binary that the application saves will come back, in this run or a later one. */
int on_clGetProgramInfo(const opencl *cl, handle program, unsigned what, size_t size, void *value, size_t *needed) {
    int status = cl->clGetProgramInfo(program, what, size, value, needed);
    program_record *r = status || what != CL_PROGRAM_BINARIES || !value ? NULL : record_find(&programs, program);
    if (!r || r->epoch != epoch) return status;
    size_t length;
    size_t *sizes = (size_t *)fetch(cl->clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, &length);
    for (size_t i = 0; i < length / sizeof *sizes && i < size / sizeof(char *); i++) {
        const char *binary = ((char **)value)[i];
        if (!binary || !sizes[i]) continue;
        text message = {0};
        text_print(&message, "{\"op\":\"saved\",\"id\":%" PRIu64 ",\"hash\":\"%016" PRIx64 "-%zu\"}", r->id,
                   hash_bytes(0, binary, sizes[i]), sizes[i]);
        link_send(&message, NULL, 0, true);
    }
    free(sizes);
    return status;
}

/* A program that was built while the shim was away is found out from the driver. */
uint64_t program_id(const opencl *cl, handle program, handle device) {
    program_record *r = record_find(&programs, program);
    if (r && r->id && r->epoch != epoch) {
        char *source = fetch(cl->clGetProgramInfo, program, CL_PROGRAM_SOURCE, NULL);
        if (source && hash_bytes(0, source, strlen(source)) == r->content) r->epoch = epoch;
        free(source);
    }
    if (r && r->id && r->epoch == epoch) return r->id;
    size_t size = 0;
    cl->clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_OPTIONS, 0, NULL, &size);
    char *options = calloc(size + 1, 1);
    if (options && size) cl->clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_OPTIONS, size, options, NULL);
    text message = begin_unit(cl, "build", device, options);
    free(options);
    return send_program(cl, &message, program);
}

/* For a program that pyopencl took from its own cache of binaries. */
void adopt_source(const opencl *cl, handle program, const char *source, size_t length, const char *options) {
    text message = begin_unit(cl, "build", first_device(cl, program, 0, NULL), options);
    remember(program, send_source(&message, source, length), hash_bytes(0, "", 0));
}

void programs_recheck(bool forget) {
    epoch++;
    if (forget) {
        records_clear(&programs);
        records_clear(&devices);
    }
}
