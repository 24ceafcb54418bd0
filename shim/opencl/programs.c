/* Tells the governor about devices and programs. The driver is asked for a source only after it has accepted it. */
#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

#include "opencl.h"

enum { MAX_DEVICES = 64, PTX_HEADER_BYTES = 4096 };
#define SPIRV_MAGIC "\x03\x02\x23\x07"

typedef struct {
    record base;
    _Atomic uint64_t id;      /* zero until the governor has been told */
    _Atomic uint64_t content; /* the hash of the source, or of the binary */
    _Atomic unsigned epoch;   /* in which the handle was last known to mean this program */
    _Atomic bool from_binary; /* created so, and not yet built */
} program_record;

typedef struct {
    record base;
    _Atomic uint64_t id;
} device_record;

static records programs = {.size = sizeof(program_record)}, devices = {.size = sizeof(device_record)};
static _Atomic unsigned epoch; /* rises whenever calls may have gone unseen */
static _Atomic unsigned builds;

/* A whole answer, with a zero after it, for the caller to free. An empty one where the driver has none. */
static char *fetch(int(*query) INFO_PARAMETERS, handle object, unsigned what, size_t *length) {
    size_t size = 0;
    if (query(object, what, 0, NULL, &size)) size = 0;
    char *answer = calloc(size + 1, 1);
    if (answer && size && query(object, what, size, answer, NULL)) {
        answer[0] = 0;
        size = 0;
    }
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
    if (!known && strstr(extensions, "cl_amd_device_attribute_query")) {
        struct {
            unsigned type;
            unsigned char unused[17], bus, device, function;
        } topology = {0};
        known = !cl->clGetDeviceInfo(device, CL_DEVICE_TOPOLOGY_AMD, sizeof topology, &topology, NULL) &&
                topology.type == CL_DEVICE_TOPOLOGY_TYPE_PCIE_AMD;
        pci[0] = 0; /* it names no domain */
        pci[1] = topology.bus;
        pci[2] = topology.device;
    }
    if (known) text_print(message, ",\"pci\":\"%04x:%02x:%02x\"", pci[0], pci[1], pci[2]);
}

static unsigned index_on_platform(const opencl *cl, handle device) {
    handle platform = NULL, siblings[MAX_DEVICES];
    unsigned count = 0, index = 0;
    if (!cl->clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL))
        cl->clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MAX_DEVICES, siblings, &count);
    while (index < count && index < MAX_DEVICES && siblings[index] != device) index++;
    return index;
}

uint64_t describe_device(const opencl *cl, handle device) {
    device_record *r = record_claim(&devices, device);
    if (!r) return 0;
    if (r->id) return r->id;
    char *name = fetch(cl->clGetDeviceInfo, device, CL_DEVICE_NAME, NULL);
    char *extensions = fetch(cl->clGetDeviceInfo, device, CL_DEVICE_EXTENSIONS, NULL);
    text message = link_message(OP_DEVICE);
    text_print(&message, ",\"id\":%" PRIuPTR ",\"index\":%u,\"name\":", (uintptr_t)device,
               index_on_platform(cl, device));
    text_quote(&message, name);
    text_print(&message, ",\"extensions\":");
    text_quote(&message, extensions);
    add_address(cl, device, extensions ? extensions : "", &message);
    link_send(&message, URGENT);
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

/* Adds the program's id: a hash of the message so far and of the source. The same text can be a new program if it
 * includes a file. */
static uint64_t add_id(text *message, const char *source, size_t length) {
    uint64_t id = hash_bytes(0, message->bytes, message->broken ? 0 : message->length);
    id = hash_bytes(id, source, length);
    bool may_include = memmem(source, length, "include", strlen("include"));
    id = mix(id, may_include ? ++builds : 0) | 1;
    text_print(message, ",\"id\":%" PRIu64, id);
    return id;
}

static void add_binary_hash(text *message, const void *binary, size_t length) {
    text_print(message, ",\"hash\":\"%016" PRIx64 "-%zu\"", hash_bytes(0, binary, length), length);
}

/* What the driver gives as the source of a program that was linked, or made from a binary. */
static uint64_t hash_of_no_source(void) { return hash_bytes(0, "", 0); }

static void send_with_bytes_that_fit(text *message, const char *bytes, size_t length) {
    if (length > MAX_SOURCE_BYTES) length = 0;
    text_print(message, ",\"bytes\":%zu", length);
    link_send_with_bytes(message, bytes, length);
}

/* Finishes a message from begin_unit. */
static uint64_t send_source(text *message, const char *source, size_t length) {
    uint64_t id = add_id(message, source, length);
    text_print(message, ",\"too_large\":%s", json_bool(length > MAX_SOURCE_BYTES));
    send_with_bytes_that_fit(message, source, length);
    return id;
}

static text begin_unit(const opencl *cl, const char *op, handle device, const char *options) {
    char folder[PATH_MAX];
    text message = link_message(op);
    text_print(&message, ",\"device\":%" PRIu64 ",\"options\":", describe_device(cl, device));
    text_quote(&message, options);
    text_print(&message, ",\"folder\":");
    text_quote(&message, getcwd(folder, sizeof folder));
    return message;
}

static uint64_t send_program(const opencl *cl, text *message, handle program) {
    char *source = fetch(cl->clGetProgramInfo, program, CL_PROGRAM_SOURCE, NULL);
    size_t length = source ? strlen(source) : 0;
    uint64_t content = hash_bytes(0, source, length);
    if (!length) { /* SPIR-V then stands for the source. A driver that knows none refuses the question. */
        free(source);
        source = fetch(cl->clGetProgramInfo, program, CL_PROGRAM_IL, &length);
    }
    uint64_t id = send_source(message, source ? source : "", length);
    remember(program, id, content);
    free(source);
    return id;
}

/* Included files may be gone soon after a build, so where the launch will wait for the analysis, the build does. */
static void await_analysis(void) {
    if (current_settings->gated) link_ask(OP_ANALYSED);
}

int on_clBuildProgram(const opencl *cl, handle program, unsigned count, const handle *listed, const char *options,
                      build_callback done, void *data) {
    int status = cl->clBuildProgram(program, count, listed, options, done, data);
    if (status) return status;
    program_record *r = record_find(&programs, program);
    size_t source_bytes = 0;
    cl->clGetProgramInfo(program, CL_PROGRAM_SOURCE, 0, NULL, &source_bytes);
    if (source_bytes > 1 || !r || !r->from_binary) {
        text message = begin_unit(cl, OP_BUILD, first_device(cl, program, count, listed), options);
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
    text message = begin_unit(cl, OP_COMPILE, first_device(cl, program, count, listed), options);
    text_print(&message, ",\"headers\":{");
    for (unsigned i = 0; i < header_count; i++) {
        char *header = fetch(cl->clGetProgramInfo, headers[i], CL_PROGRAM_SOURCE, NULL);
        if (i) text_add_string(&message, ",");
        text_quote(&message, names[i]);
        text_add_string(&message, ":");
        text_quote(&message, header);
        free(header);
    }
    text_add_string(&message, "}");
    send_program(cl, &message, program);
    return status;
}

handle on_clLinkProgram(const opencl *cl, handle context, unsigned count, const handle *listed, const char *options,
                        unsigned unit_count, const handle *units, build_callback done, void *data, int *error) {
    int own_error, *status = error ? error : &own_error;
    handle program = cl->clLinkProgram(context, count, listed, options, unit_count, units, done, data, status);
    if (!program || *status) return program;
    text message = link_message(OP_LINK);
    text_add_string(&message, ",\"units\":[");
    for (unsigned i = 0; i < unit_count; i++) {
        program_record *unit = record_find(&programs, units[i]);
        text_print(&message, "%s%" PRIu64, i ? "," : "", unit ? unit->id : 0);
    }
    text_print(&message, "],\"library\":%s", json_bool(options && strstr(options, "-create-library")));
    uint64_t id = add_id(&message, "", 0);
    link_send(&message, URGENT);
    remember(program, id, hash_of_no_source());
    await_analysis();
    return program;
}

/* NVIDIA's binaries are PTX text, and some drivers take SPIR-V for one. */
static bool can_be_counted(const char *binary, size_t length) {
    size_t header_bytes = length < PTX_HEADER_BYTES ? length : PTX_HEADER_BYTES;
    if (length >= strlen(SPIRV_MAGIC) && !memcmp(binary, SPIRV_MAGIC, strlen(SPIRV_MAGIC))) return true;
    return memmem(binary, header_bytes, ".target sm_", strlen(".target sm_"));
}

/* Of a binary that cannot be counted, the governor needs the hash alone. */
handle on_clCreateProgramWithBinary(const opencl *cl, handle context, unsigned count, const handle *listed,
                                    const size_t *sizes, const unsigned char **binaries, int *statuses, int *error) {
    handle program = cl->clCreateProgramWithBinary(context, count, listed, sizes, binaries, statuses, error);
    if (!program) return program;
    const char *binary = (const char *)binaries[0];
    size_t sent_bytes = can_be_counted(binary, sizes[0]) ? sizes[0] : 0;
    text message = link_message(OP_BINARY);
    add_binary_hash(&message, binary, sizes[0]);
    uint64_t id = add_id(&message, binary, sent_bytes);
    send_with_bytes_that_fit(&message, binary, sent_bytes);
    remember(program, id, hash_of_no_source());
    program_record *r = record_find(&programs, program);
    if (r) r->from_binary = true;
    return program;
}

/* A binary that the application saves will come back, in this run or a later one. */
int on_clGetProgramInfo(const opencl *cl, handle program, unsigned what, size_t size, void *value, size_t *needed) {
    int status = cl->clGetProgramInfo(program, what, size, value, needed);
    if (status || what != CL_PROGRAM_BINARIES || !value) return status;
    program_record *r = record_find(&programs, program);
    if (!r || r->epoch != epoch) return status;
    size_t length;
    size_t *sizes = (size_t *)fetch(cl->clGetProgramInfo, program, CL_PROGRAM_BINARY_SIZES, &length);
    for (size_t i = 0; i < length / sizeof *sizes && i < size / sizeof(char *); i++) {
        const char *binary = ((char **)value)[i];
        if (!binary || !sizes[i]) continue;
        text message = link_message(OP_SAVED);
        text_print(&message, ",\"id\":%" PRIu64, r->id);
        add_binary_hash(&message, binary, sizes[i]);
        link_send(&message, URGENT);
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
    text message = begin_unit(cl, OP_BUILD, device, options);
    free(options);
    return send_program(cl, &message, program);
}

/* For a program that pyopencl took from its own cache of binaries. */
void adopt_source(const opencl *cl, handle program, const char *source, size_t length, const char *options) {
    text message = begin_unit(cl, OP_BUILD, first_device(cl, program, 0, NULL), options);
    remember(program, send_source(&message, source, length), hash_of_no_source());
}

void programs_forget(bool is_new_governor) {
    epoch++;
    if (is_new_governor) {
        records_clear(&programs);
        records_clear(&devices);
    }
}
