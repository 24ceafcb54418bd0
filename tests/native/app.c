/* A native application for the tests and benchmarks: app SCENARIO [ARGUMENT...]
 * With -DDLOPEN it opens the loader itself, as hashcat does. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef DLOPEN
static void *loader;
#define CL(name) ((__typeof__(&cl##name))dlsym(loader, "cl" #name))
#else
#define CL(name) cl##name
#endif
#define SHOW(call) printf("%s: %d\n", #call, (int)(call))

static const char *pieces[] = {
    "kernel void count(global int *a, global int *b, int n) { atomic_add(a, n); }\nIGNORED",
    "kernel void wave(global float *a, global int *b, int n) { for (int i = 0; i < n; i++) a[1] = sin(a[1]); }\n",
    /* Stores the simulated clock that it ran at. */
    "kernel void look(global int *a, global volatile int *gpu, int n) { a[n] = gpu[0]; }\n",
};
static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_program program;
static cl_mem results, other;
static const size_t one = 1;
static int launches;

static double now_us(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static cl_program from_source(void) {
    size_t lengths[] = {strlen(pieces[0]) - strlen("IGNORED"), 0, 0};
    return CL(CreateProgramWithSource)(context, 3, pieces, lengths, NULL);
}

static cl_program built(cl_program unbuilt) {
    if (CL(BuildProgram)(unbuilt, 0, NULL, NULL, NULL, NULL)) exit(3);
    return unbuilt;
}

static cl_kernel prepared(cl_kernel kernel, int n) {
    CL(SetKernelArg)(kernel, 0, sizeof results, &results);
    CL(SetKernelArg)(kernel, 1, sizeof other, &other);
    CL(SetKernelArg)(kernel, 2, sizeof n, &n);
    return kernel;
}

static cl_kernel kernel_of(const char *name, int n) { return prepared(CL(CreateKernel)(program, name, NULL), n); }

static void launch(cl_command_queue on, cl_kernel kernel) {
    if (CL(EnqueueNDRangeKernel)(on, kernel, 1, NULL, &one, NULL, 0, NULL, NULL)) exit(4);
}

static int result(int place) {
    int value;
    CL(EnqueueReadBuffer)(queue, results, CL_TRUE, place * sizeof value, sizeof value, &value, 0, NULL, NULL);
    return value;
}

/* Seven launches of `count` and one of `wave`, by every way to make a kernel and to launch it. */
static void ways(void) {
    cl_kernel all[3], kernel = kernel_of("count", 1);
    launch(queue, kernel);
    CL(RetainKernel)(kernel);
    CL(ReleaseKernel)(kernel);
    CL(EnqueueTask)(queue, kernel, 0, NULL, NULL);
    launch(queue, CL(CloneKernel)(kernel, NULL));
    for (int i = 0; i < 3; i++) { /* the handle is likely to be reused, and by another kernel */
        CL(Finish)(queue);
        CL(ReleaseKernel)(kernel);
        launch(queue, kernel = kernel_of(i == 1 ? "wave" : "count", 1));
    }
    CL(CreateKernelsInProgram)(program, 3, all, NULL);
    for (int i = 0; i < 3; i++) {
        char name[16];
        CL(GetKernelInfo)(all[i], CL_KERNEL_FUNCTION_NAME, sizeof name, name, NULL);
        if (!strcmp(name, "count")) launch(queue, prepared(all[i], 1));
    }
    cl_program object = from_source();
    CL(CompileProgram)(object, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL);
    program = CL(LinkProgram)(context, 0, NULL, NULL, 1, &object, NULL, NULL, NULL);
    launch(queue, kernel_of("count", 1));
    printf("%d\n", result(0));
}

static void save(const char *path) {
    size_t size;
    CL(GetProgramInfo)(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL);
    unsigned char *binary = malloc(size);
    CL(GetProgramInfo)(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL);
    FILE *file = fopen(path, "wb");
    fwrite(binary, 1, size, file);
    fclose(file);
}

static void load(const char *path) {
    int fd = open(path, O_RDONLY);
    size_t size = lseek(fd, 0, SEEK_END);
    const unsigned char *binary = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    program = built(CL(CreateProgramWithBinary)(context, 1, &device, &size, &binary, NULL, NULL));
    launch(queue, kernel_of("wave", 1000));
    CL(Finish)(queue);
}

static atomic_int callbacks;
static void on_complete(cl_event event, cl_int status, void *data) { callbacks += event && !status && !data; }

/* All that an application can observe, for comparing with a run without the shim. */
static void observe(void) {
    cl_kernel kernel = kernel_of("count", 1), unset = CL(CreateKernel)(program, "count", NULL);
    cl_event event = NULL, none = NULL;
    cl_int status;
    cl_ulong value = 0;
    const size_t three = 3, two = 2;
    const char *broken = "kernel void k() { nonsense }";
    SHOW(CL(EnqueueNDRangeKernel)(NULL, kernel, 1, NULL, &one, NULL, 0, NULL, &event));
    SHOW(CL(EnqueueNDRangeKernel)(queue, unset, 1, NULL, &one, NULL, 0, NULL, &event));
    SHOW(CL(EnqueueNDRangeKernel)(queue, kernel, 0, NULL, &one, NULL, 0, NULL, &event));
    SHOW(CL(EnqueueNDRangeKernel)(queue, kernel, 9, NULL, &one, NULL, 0, NULL, &event));
    SHOW(CL(EnqueueNDRangeKernel)(queue, kernel, 1, NULL, &three, &two, 0, NULL, &event));
    SHOW(CL(EnqueueNDRangeKernel)(queue, kernel, 1, NULL, &one, NULL, 0, &none, &event));
    SHOW(CL(EnqueueNDRangeKernel)(queue, kernel, 1, NULL, &one, NULL, 1, &none, &event));
    SHOW(event == NULL);
    SHOW(CL(SetKernelArg)(NULL, 0, 4, &status));
    SHOW(CL(SetKernelArg)(kernel, 99, 4, &status));
    SHOW(CL(SetKernelArg)(kernel, 2, 4, NULL));
    SHOW(CL(ReleaseKernel)(NULL));
    SHOW(CL(RetainCommandQueue)(NULL));
    SHOW(CL(BuildProgram)(NULL, 0, NULL, NULL, NULL, NULL));
    SHOW(CL(BuildProgram)(CL(CreateProgramWithSource)(context, 1, &broken, NULL, NULL), 0, NULL, "", NULL, NULL));
    SHOW(CL(GetProgramInfo)(NULL, CL_PROGRAM_BINARIES, 0, NULL, NULL));
    SHOW((CL(CreateProgramWithBinary)(context, 1, &device, NULL, NULL, NULL, &status), status));
    SHOW((CL(LinkProgram)(context, 0, NULL, NULL, 0, NULL, NULL, NULL, &status), status));
    SHOW((CL(CreateBuffer)(context, 0, 0, NULL, &status), status));
    SHOW((CL(CloneKernel)(NULL, &status), status));
    SHOW(CL(EnqueueTask)(queue, kernel, 0, NULL, &event));
    SHOW(CL(SetEventCallback)(event, CL_COMPLETE, on_complete, NULL));
    SHOW(CL(WaitForEvents)(1, &event));
    SHOW((CL(GetEventInfo)(event, CL_EVENT_COMMAND_TYPE, sizeof status, &status, NULL), status));
    SHOW(CL(GetEventProfilingInfo)(event, CL_PROFILING_COMMAND_END, sizeof value, &value, NULL));
    SHOW((CL(GetCommandQueueInfo)(queue, CL_QUEUE_PROPERTIES, sizeof value, &value, NULL), value));
    while (!callbacks) usleep(100);
    SHOW(result(0));
    SHOW(wait(NULL));
}

/* On an out-of-order queue, the first kernel waits for an event that is set only once the second has finished. */
static void out_of_order(void) {
    cl_command_queue loose = CL(CreateCommandQueue)(context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
    cl_event later = CL(CreateUserEvent)(context, NULL), done = CL(CreateUserEvent)(context, NULL), second;
    CL(SetUserEventStatus)(done, CL_COMPLETE);
    CL(EnqueueNDRangeKernel)(loose, kernel_of("count", 1), 1, NULL, &one, NULL, 1, &later, NULL);
    if (!CL(EnqueueNDRangeKernel)(loose, kernel_of("count", 10), 1, NULL, &one, NULL, 1, &done, &second))
        CL(WaitForEvents)(1, &second); /* a refused launch gives no event */
    printf("%d ", result(0));
    CL(SetUserEventStatus)(later, CL_COMPLETE);
    CL(Finish)(loose);
    printf("%d\n", result(0));
}

static long resident_kb(void) {
    long size, resident = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%ld %ld", &size, &resident) != 2) resident = 0;
    fclose(file);
    return resident * (sysconf(_SC_PAGESIZE) / 1024);
}

static void *churn(void *unused) {
    cl_command_queue own = CL(CreateCommandQueue)(context, device, 0, NULL);
    for (int done = 0; done < launches; done += 50) {
        cl_kernel kernel = kernel_of("count", 1);
        for (int i = 0; i < 50; i++) launch(i % 10 ? own : queue, kernel);
        CL(ReleaseKernel)(kernel);
        CL(Finish)(own);
        CL(Finish)(queue);
    }
    CL(ReleaseCommandQueue)(own);
    return unused;
}

/* Eight threads, in four rounds, with the memory after each. */
static void threads(int total) {
    launches = total / 32;
    for (int round = 0; round < 4; round++) {
        pthread_t all[8];
        for (int i = 0; i < 8; i++) pthread_create(&all[i], NULL, churn, NULL);
        for (int i = 0; i < 8; i++) pthread_join(all[i], NULL);
        printf("%ld ", resident_kb());
    }
    printf("%d\n", result(0));
}

/* Microseconds for each launch with its three arguments, for each batch that standard input asks for. */
static void cost(int count) {
    cl_kernel kernel = kernel_of("count", 1);
    while (getchar() != EOF) {
        double began = now_us();
        for (int i = 0; i < count; i++) launch(queue, prepared(kernel, 1));
        CL(Finish)(queue);
        printf("%f\n", (now_us() - began) / count);
    }
}

/* Makes the simulated GPU's memory, which begins with its clock, every kernel's second argument. */
static void map_gpu(void) {
    int fd = open(getenv("SIMULATION_FILE"), O_RDWR);
    void *gpu = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    other = CL(CreateBuffer)(context, CL_MEM_USE_HOST_PTR, 4096, gpu, NULL);
}

/* Launches until it is killed, or says what clock each launch ran at. */
static void look(int count) {
    map_gpu();
    for (int i = 0; !count; i++) {
        launch(queue, kernel_of("look", 0));
        if (result(0) && !i) puts("running");
    }
    for (int i = 0; i < count; i++) launch(queue, kernel_of("look", i));
    for (int i = 0; i < count; i++) printf("%d\n", result(i));
}

/* Keeps launching until its input ends, and says whether every launch has run. */
static void until_eof(void) {
    cl_kernel kernel = kernel_of("count", 1);
    struct pollfd input = {.fd = 0, .events = POLLIN};
    int count = 0;
    do {
        launch(queue, kernel);
        count++;
        CL(Finish)(queue);
    } while (poll(&input, 1, 2) <= 0);
    puts(result(0) == count ? "right" : "wrong");
}

static void exit_with_five(int signal_number) { exit(signal_number == SIGTERM ? 5 : 6); }

/* A launch that is sure to be watched, and so carries all that went unwatched before it. */
static void launch_after_a_gap(cl_command_queue on, cl_kernel kernel) {
    CL(Finish)(on);
    usleep(15000);
    launch(on, kernel);
    CL(Finish)(on);
}

/* Queue n of three gets n * `rounds` launches of `count`, a fifth as many of `wave`, and one more of `count`. The third
 * is made once the second has been released, and is likely to get its handle. The driver refuses some launches. */
static void queues(int rounds) {
    cl_kernel count = kernel_of("count", 1), wave = kernel_of("wave", 1);
    cl_kernel unset = CL(CreateKernel)(program, "count", NULL);
    for (int n = 1; n <= 3; n++) {
        cl_command_queue on = n == 1 ? queue : CL(CreateCommandQueue)(context, device, 0, NULL);
        for (int i = 0; i < n * rounds; i++) {
            launch(on, count);
            if (i % 5 == 0) launch(on, wave);
            if (i % 7 == 0 && !CL(EnqueueNDRangeKernel)(on, count, 1, NULL, &one, &(size_t){3}, 0, NULL, NULL)) exit(5);
            if (i % 90 == 0 && !CL(EnqueueTask)(on, unset, 0, NULL, NULL)) exit(5);
            if (i % 50 == 0) CL(Finish)(on);
        }
        launch_after_a_gap(on, count);
        if (n > 1) CL(ReleaseCommandQueue)(on);
    }
}

/* Three launches that wait in the queue together, and then one alone. */
static void backlog(void) {
    cl_kernel kernel = kernel_of("count", 1);
    cl_event later = CL(CreateUserEvent)(context, NULL);
    for (int i = 0; i < 3; i++) CL(EnqueueTask)(queue, kernel, 1, &later, NULL);
    CL(SetUserEventStatus)(later, CL_COMPLETE);
    CL(Finish)(queue);
    getchar();
    launch_after_a_gap(queue, kernel);
}

static void exit_from_callback(cl_event event, cl_int status, void *data) { exit(event && status && !data ? 7 : 8); }

/* Ends with a kernel that the driver has yet to compile, or from inside the driver. */
static void leave_early(const char *how) {
    cl_event gate = CL(CreateUserEvent)(context, NULL), event;
    CL(EnqueueTask)(queue, kernel_of("wave", 1), 1, &gate, &event);
    if (!strcmp(how, "callback")) CL(SetEventCallback)(event, CL_SUBMITTED, exit_from_callback, NULL);
    CL(SetUserEventStatus)(gate, CL_COMPLETE);
    if (!strcmp(how, "callback")) CL(Finish)(queue);
}

/* A child that exits in the ordinary way, and then a new image, in the middle of the work. */
static void fork_and_exec(char *self) {
    launch(queue, kernel_of("count", 1));
    CL(Finish)(queue);
    if (!fork()) _exit(0);
    wait(NULL);
    execl(self, self, "ways", NULL);
}

/* Closes every descriptor from `first` on, and takes all their numbers for sockets of its own. Each end is sent one
 * byte. Exits 6 unless that is all that it then holds, here and in a forked child. */
static void reuse_descriptors(int first) {
    enum { PAIRS = 300 };
    int ends[2 * PAIRS], status;
    char bytes[64];
    launch_after_a_gap(queue, kernel_of("count", 1));
    closefrom(first);
    for (int i = 0; i < PAIRS; i++) socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, &ends[2 * i]);
    for (int i = 0; i < 2 * PAIRS; i++) send(ends[i], "x", 1, 0);
    if (!fork()) {
        for (int i = 0; i < 2 * PAIRS; i++)
            if (fcntl(ends[i], F_GETFD) < 0) _exit(6);
        _exit(0);
    }
    for (int n = 2; n < 6; n++) launch_after_a_gap(queue, kernel_of("count", n));
    if (wait(&status) < 0 || status || result(0) != 15) exit(6);
    for (int i = 0; i < 2 * PAIRS; i++)
        if (recv(ends[i], bytes, sizeof bytes, 0) != 1 || recv(ends[i], bytes, sizeof bytes, 0) != -1) exit(6);
}

static atomic_int child_signals;
static void on_child_signal(int number) { child_signals += number == SIGCHLD; }

/* Waits for all its children, of which it has made none. */
static void reap(void) {
    int children = 0;
    launch_after_a_gap(queue, kernel_of("count", 1));
    alarm(20);
    while (wait(NULL) > 0) children++;
    printf("%d children, %d signals\n", children, child_signals);
}

/* Returns from main with a kernel queued, once the clock is 900 MHz. */
static void leave_locked(void) {
    map_gpu();
    cl_kernel kernel = kernel_of("look", 0);
    while (result(0) != 900) launch(queue, kernel);
    cl_event never = CL(CreateUserEvent)(context, NULL);
    usleep(15000);
    CL(EnqueueTask)(queue, kernel, 1, &never, NULL);
}

/* Releases an object of each kind just after a launch, and says what clock each launch ran at. */
static void release(void) {
    map_gpu();
    for (int i = 0; i < 7; i++) {
        cl_kernel kernel = kernel_of("look", i);
        cl_mem buffer = CL(CreateBuffer)(context, 0, 4, NULL, NULL);
        launch(queue, kernel);
        if (i == 0) CL(ReleaseKernel)(kernel);
        if (i == 1) CL(ReleaseMemObject)(buffer);
        if (i == 2) CL(ReleaseProgram)(from_source());
        if (i == 3) CL(ReleaseSampler)(CL(CreateSampler)(context, CL_FALSE, CL_ADDRESS_NONE, CL_FILTER_NEAREST, NULL));
        if (i == 4) CL(ReleaseCommandQueue)(CL(CreateCommandQueue)(context, device, 0, NULL));
        if (i == 5 && !CL(RetainContext)(context)) CL(ReleaseContext)(context);
        if (i == 6) CL(ReleaseDevice)(device);
    }
    for (int i = 0; i < 7; i++) printf("%d\n", result(i));
}

/* Releases a kernel whose launch cannot start before that call has returned. */
static void release_early(void) {
    for (int i = 0; i < 300; i++) {
        cl_kernel kernel = kernel_of("count", 1);
        cl_event later = CL(CreateUserEvent)(context, NULL);
        CL(EnqueueTask)(queue, kernel, 1, &later, NULL);
        CL(ReleaseKernel)(kernel);
        CL(SetUserEventStatus)(later, CL_COMPLETE);
    }
    printf("%d\n", result(0));
}

/* Launches whose integer argument is of another magnitude each time. */
static void changing(int count) {
    cl_kernel kernel = kernel_of("count", 0);
    for (int i = 0; i < count; i++) {
        launch(queue, prepared(kernel, rand() >> rand() % 31));
        if (i % 1000 == 0) CL(Finish)(queue);
    }
    CL(Finish)(queue);
    puts("done");
}

/* One launch from each of so many different programs. */
static void programs(int count) {
    for (int i = 0; i < count; i++) {
        char options[32];
        snprintf(options, sizeof options, "-DNUMBER=%d", i);
        if (CL(BuildProgram)(program = from_source(), 0, NULL, options, NULL, NULL)) exit(3);
        launch(queue, kernel_of("count", 1));
    }
    printf("%d\n", result(0));
}

int main(int argc, char **argv) {
    static int zeros[1024];
    const char *scenario = argv[1], *argument = argc > 2 ? argv[2] : "0";
    cl_platform_id platforms[16];
    cl_uint count;
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!strcmp(argument, "as-subreaper")) prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (!strcmp(scenario, "reap")) signal(SIGCHLD, on_child_signal);
#ifdef DLOPEN
    if (!(loader = dlopen("libOpenCL.so.1", RTLD_NOW))) return 2;
#endif
    if (CL(GetPlatformIDs)(16, platforms, &count)) return 2;
    for (cl_uint i = 0; i < count && i < 16 && !device; i++)
        if (CL(GetDeviceIDs)(platforms[i], CL_DEVICE_TYPE_GPU, 1, &device, NULL)) device = NULL;
    if (!device && CL(GetDeviceIDs)(platforms[0], CL_DEVICE_TYPE_ALL, 1, &device, NULL)) return 2;
    context = CL(CreateContext)(NULL, 1, &device, NULL, NULL, NULL);
    queue = CL(CreateCommandQueue)(context, device, 0, NULL);
    results = CL(CreateBuffer)(context, CL_MEM_COPY_HOST_PTR, sizeof zeros, zeros, NULL);
    other = CL(CreateBuffer)(context, CL_MEM_COPY_HOST_PTR, sizeof zeros, zeros, NULL);
    if (!strcmp(scenario, "load")) return load(argument), 0;
    program = built(from_source());
    if (!strcmp(scenario, "ways")) ways();
    if (!strcmp(scenario, "save")) save(argument);
    if (!strcmp(scenario, "observe")) observe();
    if (!strcmp(scenario, "out-of-order")) out_of_order();
    if (!strcmp(scenario, "threads")) threads(atoi(argument));
    if (!strcmp(scenario, "cost")) cost(atoi(argument));
    if (!strcmp(scenario, "look")) look(atoi(argument));
    if (!strcmp(scenario, "until-eof")) until_eof();
    if (!strcmp(scenario, "handle-term")) signal(SIGTERM, exit_with_five), until_eof(), fflush(stdout);
    if (!strcmp(scenario, "queues")) queues(atoi(argument));
    if (!strcmp(scenario, "backlog")) backlog();
    if (!strcmp(scenario, "leave-early")) leave_early(argument);
    if (!strcmp(scenario, "exec")) fork_and_exec(argv[0]);
    if (!strcmp(scenario, "reuse-descriptors")) reuse_descriptors(atoi(argument));
    if (!strcmp(scenario, "reap")) reap();
    if (!strcmp(scenario, "leave-locked")) leave_locked();
    if (!strcmp(scenario, "leave-locked-when-told")) leave_locked(), puts("locked"), fflush(stdout), getchar();
    if (!strcmp(scenario, "release")) release();
    if (!strcmp(scenario, "release-early")) release_early();
    if (!strcmp(scenario, "changing")) changing(atoi(argument));
    if (!strcmp(scenario, "programs")) programs(atoi(argument));
    return 0;
}
