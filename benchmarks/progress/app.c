/* app SOURCE SCENARIO SECONDS: runs two halves, the second with a longer kernel, and prints its own timing as JSON. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(call) check((call), #call)
#define LONGER 1.1
#define MARK_EVERY_S 0.005
#define ALONE_S 4.0 /* at the start of each half, the short kernel has no company */
#define PROBE_S 0.1
enum { MOST_PROBES = 1000, TRUTH_ROUNDS = 4, CALIBRATION_ROUNDS = 30, TRANSFER_BYTES = 1 << 20 };

typedef struct {
    const char *kernel;
    double seconds;
    int batch;
    size_t gpu_items, cpu_items;
} Shape;

typedef struct {
    const char *name;
    Shape tested, company;
    bool transfers;
} Scenario;

static const Scenario SCENARIOS[] = {
    {.name = "one-queue", .tested = {"spin", 2e-3, 100, 1 << 20, 1024}},
    {.name = "two-queues", .tested = {"stream", 5e-4, 20, 1 << 20, 256}, .company = {"spin", 0.34, 2, 1 << 22, 1024}},
    {.name = "side-by-side", .tested = {"stream", 5e-4, 20, 1 << 20, 256}, .company = {"spin", 2e-3, 20, 1 << 20, 1024}},
    {.name = "transfers", .tested = {"stream", 5e-4, 1, 1 << 20, 256}, .transfers = true},
    {.name = "tiny", .tested = {"spin", 5e-6, 4000, 1024, 1}},
};

typedef struct {
    double at_s;
    long launches;
} Mark;

/* One queue, with all that it launches and how far it has got. */
typedef struct {
    Shape shape;
    cl_command_queue queue;
    cl_kernel kernel, probe;
    cl_mem count, in, out;
    size_t items;
    void *transferred; /* NULL if there are no transfers */
    double from_s, until_s;
    Mark *marks;
    size_t marked;
} Lane;

static cl_device_id device;
static cl_context context;
static cl_program program;
static cl_command_queue profiling;
static bool is_gpu;

static void check(cl_int status, const char *what) {
    if (status == CL_SUCCESS) return;
    fprintf(stderr, "OpenCL error %d from %s\n", status, what);
    exit(1);
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static bool find_device(cl_device_type type) {
    cl_platform_id platforms[16];
    cl_uint count;
    CHECK(clGetPlatformIDs(16, platforms, &count));
    for (cl_uint i = 0; i < count && i < 16; i++)
        if (clGetDeviceIDs(platforms[i], type, 1, &device, NULL) == CL_SUCCESS) return true;
    return false;
}

static void set_up(const char *path) {
    static char text[1 << 14];
    const char *source = text;
    cl_int status;
    FILE *file = fopen(path, "r");
    if (!file || !fread(text, 1, sizeof text - 1, file)) {
        perror(path);
        exit(1);
    }
    fclose(file);
    is_gpu = find_device(CL_DEVICE_TYPE_GPU);
    if (!is_gpu && !find_device(CL_DEVICE_TYPE_ALL)) check(CL_DEVICE_NOT_FOUND, "clGetDeviceIDs");
    context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    check(status, "clCreateContext");
    program = clCreateProgramWithSource(context, 1, &source, NULL, &status);
    check(status, "clCreateProgramWithSource");
    CHECK(clBuildProgram(program, 1, &device, "", NULL, NULL));
    profiling = clCreateCommandQueue(context, device, CL_QUEUE_PROFILING_ENABLE, &status);
    check(status, "clCreateCommandQueue");
}

static cl_mem zeros(size_t bytes) {
    cl_int status;
    void *memory = calloc(bytes, 1);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, memory, &status);
    check(status, "clCreateBuffer");
    free(memory);
    return buffer;
}

static cl_kernel kernel_for(const Lane *lane, const char *prefix, cl_uint mask) {
    char name[64];
    cl_int status;
    snprintf(name, sizeof name, "%s%s", prefix, lane->shape.kernel);
    cl_kernel kernel = clCreateKernel(program, name, &status);
    check(status, "clCreateKernel");
    CHECK(clSetKernelArg(kernel, 0, sizeof lane->count, &lane->count));
    CHECK(clSetKernelArg(kernel, 1, sizeof lane->in, &lane->in));
    CHECK(clSetKernelArg(kernel, 2, sizeof lane->out, &lane->out));
    CHECK(clSetKernelArg(kernel, 3, sizeof mask, &mask));
    return kernel;
}

static Lane new_lane(Shape shape, bool transfers, double half_s) {
    cl_int status;
    cl_uint floats = is_gpu ? 1 << 27 : 1 << 20; /* far more than a GPU's cache */
    Lane lane = {.shape = shape, .items = is_gpu ? shape.gpu_items : shape.cpu_items};
    lane.queue = clCreateCommandQueue(context, device, 0, &status);
    check(status, "clCreateCommandQueue");
    lane.count = zeros(sizeof(cl_uint));
    lane.in = zeros(floats * sizeof(float));
    lane.out = zeros(lane.items * sizeof(float) + TRANSFER_BYTES);
    lane.kernel = kernel_for(&lane, "", floats - 1);
    lane.probe = kernel_for(&lane, "probe_", floats - 1);
    lane.transferred = transfers ? calloc(TRANSFER_BYTES, 1) : NULL;
    lane.marks = calloc((size_t)(half_s / MARK_EVERY_S) + 4, sizeof(Mark));
    return lane;
}

static void set_count(const Lane *lane, cl_uint count) {
    CHECK(clEnqueueWriteBuffer(lane->queue, lane->count, CL_TRUE, 0, sizeof count, &count, 0, NULL, NULL));
    CHECK(clFinish(lane->queue));
}

static void launch(const Lane *lane, cl_command_queue queue, cl_kernel kernel, cl_event *event) {
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &lane->items, NULL, 0, NULL, event));
}

/* The mean duration of the probe, by the device's own clock. */
static double profiled_s(const Lane *lane, cl_uint count) {
    static cl_event events[MOST_PROBES];
    int launches = 1 + PROBE_S / lane->shape.seconds;
    double total_s = 0;
    if (launches > MOST_PROBES) launches = MOST_PROBES;
    set_count(lane, count);
    for (int i = 0; i < launches; i++) launch(lane, profiling, lane->probe, &events[i]);
    CHECK(clFinish(profiling));
    for (int i = 0; i < launches; i++) {
        cl_ulong start_ns, end_ns;
        CHECK(clGetEventProfilingInfo(events[i], CL_PROFILING_COMMAND_START, sizeof start_ns, &start_ns, NULL));
        CHECK(clGetEventProfilingInfo(events[i], CL_PROFILING_COMMAND_END, sizeof end_ns, &end_ns, NULL));
        CHECK(clReleaseEvent(events[i]));
        total_s += (end_ns - start_ns) / 1e9;
    }
    return total_s / launches;
}

/* The time for each launch of a deep run, which includes what lies between two launches. */
static double in_run_s(const Lane *lane, cl_uint count) {
    int launches = 1 + PROBE_S / lane->shape.seconds;
    set_count(lane, count);
    double began_s = now_s();
    for (int i = 0; i < launches; i++) launch(lane, lane->queue, lane->probe, NULL);
    CHECK(clFinish(lane->queue));
    return (now_s() - began_s) / launches;
}

static cl_uint calibrated(const Lane *lane) {
    double count = 16;
    profiled_s(lane, count); /* the first launch may compile */
    for (int round = 0; round < CALIBRATION_ROUNDS; round++) {
        double factor = lane->shape.seconds / profiled_s(lane, count);
        count *= factor > 16 ? 16 : factor;
        if (count < 16) return 16;
        if (factor > 0.97 && factor < 1.03) break;
    }
    return count;
}

/* Part of a launch's time does not grow with the count. */
static cl_uint raised(const Lane *lane, cl_uint count) {
    double once_s = profiled_s(lane, count), growth = profiled_s(lane, 2 * count) / once_s - 1;
    growth = growth < 0.1 ? 0.1 : growth > 1 ? 1 : growth;
    return count * (1 + (LONGER - 1) / growth) + 0.5;
}

static void run_batch(const Lane *lane) {
    cl_command_queue queue = lane->queue;
    if (lane->transferred)
        CHECK(clEnqueueWriteBuffer(queue, lane->in, CL_TRUE, 0, TRANSFER_BYTES, lane->transferred, 0, NULL, NULL));
    for (int i = 0; i < lane->shape.batch; i++) launch(lane, queue, lane->kernel, NULL);
    if (lane->transferred)
        CHECK(clEnqueueReadBuffer(queue, lane->out, CL_TRUE, 0, TRANSFER_BYTES, lane->transferred, 0, NULL, NULL));
    else
        CHECK(clFinish(queue));
}

static void *run_half(void *argument) {
    Lane *lane = argument;
    while (now_s() < lane->from_s) nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    Mark latest = {now_s(), 0};
    lane->marks[0] = latest;
    lane->marked = 1;
    while (latest.at_s < lane->until_s) {
        run_batch(lane);
        latest = (Mark){now_s(), latest.launches + lane->shape.batch};
        if (latest.at_s - lane->marks[lane->marked - 1].at_s >= MARK_EVERY_S || latest.at_s >= lane->until_s)
            lane->marks[lane->marked++] = latest;
    }
    return NULL;
}

static void print_half(const Lane *lanes, int lane_count, double start_s, double end_s, cl_uint count) {
    printf("{\"start_s\": %.6f, \"end_s\": %.6f, \"count\": %u, \"queues\": [", start_s, end_s, count);
    for (const Lane *lane = lanes; lane < lanes + lane_count; lane++) {
        long launches = lane->marks[lane->marked - 1].launches;
        printf("%s{\"launches\": %ld, \"progress\": [", lane > lanes ? ", " : "", launches);
        for (size_t i = 0; i < lane->marked; i++)
            printf("%s[%.6f,%ld]", i ? "," : "", lane->marks[i].at_s, lane->marks[i].launches);
        printf("]}");
    }
    printf("]}");
}

/* The two counts take turns, so that a drifting clock does not favour one. */
static void print_truth(const Lane *lane, const cl_uint counts[2]) {
    double durations_s[2] = {0}, in_runs_s[2] = {0};
    for (int turn = 0; turn < 2 * TRUTH_ROUNDS; turn++) {
        int half = turn % 4 == 1 || turn % 4 == 2;
        durations_s[half] += profiled_s(lane, counts[half]) / TRUTH_ROUNDS;
        in_runs_s[half] += in_run_s(lane, counts[half]) / TRUTH_ROUNDS;
    }
    printf("\"duration_s\": [%.9f, %.9f], ", durations_s[0], durations_s[1]);
    printf("\"in_run_s\": [%.9f, %.9f]", in_runs_s[0], in_runs_s[1]);
}

int main(int argc, char **argv) {
    const Scenario *scenario = NULL;
    for (size_t i = 0; argc == 4 && i < sizeof SCENARIOS / sizeof *SCENARIOS; i++)
        if (!strcmp(argv[2], SCENARIOS[i].name)) scenario = &SCENARIOS[i];
    double half_s = scenario ? atof(argv[3]) : 0;
    if (!(half_s > ALONE_S)) {
        fprintf(stderr, "usage: app SOURCE SCENARIO SECONDS\n");
        return 2;
    }
    set_up(argv[1]);
    Lane lanes[2] = {new_lane(scenario->tested, scenario->transfers, half_s)};
    int lane_count = 1;
    if (scenario->company.kernel) {
        lanes[lane_count++] = new_lane(scenario->company, false, half_s);
        set_count(&lanes[1], calibrated(&lanes[1]));
    }
    cl_uint counts[2] = {calibrated(&lanes[0])};
    counts[1] = raised(&lanes[0], counts[0]);

    printf("{\"scenario\": \"%s\", \"kernel\": \"%s\", \"halves\": [", scenario->name, scenario->tested.kernel);
    for (int half = 0; half < 2; half++) {
        pthread_t company;
        set_count(&lanes[0], counts[half]);
        double start_s = now_s();
        lanes[0].until_s = lanes[1].until_s = start_s + half_s;
        lanes[1].from_s = start_s + ALONE_S;
        if (lane_count > 1 && pthread_create(&company, NULL, run_half, &lanes[1])) return 1;
        run_half(&lanes[0]);
        if (lane_count > 1) pthread_join(company, NULL);
        printf("%s", half ? ", " : "");
        print_half(lanes, lane_count, start_s, now_s(), counts[half]);
    }
    printf("], ");
    print_truth(&lanes[0], counts);
    printf("}\n");
    return 0;
}
