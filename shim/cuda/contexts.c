/* A context's events go with it, and using one after that can crash. So each use is a visit, and no context ends during
 * a visit. Visitors never wait: ending a context takes as long as its queued work. */
#include <inttypes.h>

#include "tap.h"

enum { MAX_DEVICES = 256, UUID_BYTES = 16 };

static records contexts = {.size = sizeof(context_record)};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the spare timers, and of new lives */
static pthread_mutex_t primary_locks[MAX_DEVICES];       /* of their references, so that the last release can be told */
static _Atomic bool is_announced[MAX_DEVICES];

/* Devices. */

static int attribute(int device, int which) {
    int value;
    return driver.cuDeviceGetAttribute(&value, which, device) ? 0 : value;
}

/* Under MIG the first call gives the whole GPU's UUID, and the second the instance's. */
static void add_identity(int device, text *message) {
    unsigned char uuid[UUID_BYTES], of_instance[UUID_BYTES];
    bool has_uuid = !driver.cuDeviceGetUuid(uuid, device) || !driver.cuDeviceGetUuid_v2(uuid, device);
    if (has_uuid) {
        text_add_string(message, ",\"uuid\":\"");
        for (int i = 0; i < UUID_BYTES; i++) text_print(message, "%02x", uuid[i]);
        text_add_string(message, "\"");
    }
    text_print(message, ",\"pci\":\"%04x:%02x:%02x\"", attribute(device, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
               attribute(device, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID), attribute(device, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID));
    bool has_both = has_uuid && !driver.cuDeviceGetUuid_v2(of_instance, device);
    if (has_both && memcmp(uuid, of_instance, UUID_BYTES))
        text_add_string(message, ",\"shared_by\":\"MIG\"");
    else if (attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED))
        text_add_string(message, ",\"shared_by\":\"MPS\"");
}

/* Small numbers, which no OpenCL device's address can be. */
uint64_t announce_device(int device) {
    uint64_t id = device + 1;
    if (is_announced[device % MAX_DEVICES]) return id;
    char name[256] = "";
    driver.cuDeviceGetName(name, sizeof name - 1, device);
    text message = link_message(OP_DEVICE);
    text_print(&message, ",\"id\":%" PRIu64 ",\"index\":%d,\"name\":", id, device);
    text_quote(&message, name);
    add_identity(device, &message);
    link_send(&message, URGENT);
    is_announced[device % MAX_DEVICES] = true;
    return id;
}

void contexts_forget_devices(void) {
    for (int i = 0; i < MAX_DEVICES; i++) is_announced[i] = false;
}

/* Contexts. */

static bool ask_device(handle context, int *device) {
    if (driver.cuCtxPushCurrent_v2(context)) return false;
    bool is_known = !driver.cuCtxGetDevice(device) && *device >= 0;
    driver.cuCtxPopCurrent_v2(&context);
    return is_known;
}

context_ref know_context(handle context) {
    static uint64_t lives;
    context_record *c = record_find(&contexts, context);
    if (c && c->life) return (context_ref){c, c->life};
    int device;
    if (!context || !ask_device(context, &device) || !(c = record_claim(&contexts, context))) return (context_ref){0};
    pthread_mutex_lock(&lock);
    c->device = device;
    if (!c->life) c->life = ++lives;
    pthread_mutex_unlock(&lock);
    return (context_ref){c, c->life};
}

entry context_enter(context_ref c, visit *v) {
    v->ending = &c.record->ending;
    if (pthread_rwlock_tryrdlock(v->ending)) return BUSY;
    if (!context_lives(c) || driver.cuCtxPushCurrent_v2(c.record->base.object)) {
        pthread_rwlock_unlock(v->ending);
        return ENDED;
    }
    v->capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(&v->capture_mode);
    return ENTERED;
}

void context_leave(visit *v) {
    driver.cuThreadExchangeStreamCaptureMode(&v->capture_mode);
    driver.cuCtxPopCurrent_v2(&(handle){NULL});
    pthread_rwlock_unlock(v->ending);
}

/* Timers. They are used again, and destroyed only with their context. */

static timer *make_timer(context_ref c) {
    visit v;
    timer *t = calloc(1, sizeof *t);
    if (t && context_enter(c, &v) == ENTERED) {
        if (!driver.cuEventCreate(&t->before, 0)) {
            if (!driver.cuEventCreate(&t->after, 0))
                t->context = c;
            else
                driver.cuEventDestroy_v2(t->before);
        }
        context_leave(&v);
    }
    if (t && t->context.record) return t;
    free(t);
    return NULL;
}

timer *timer_take(context_ref c) {
    if (pthread_rwlock_tryrdlock(&c.record->ending)) return NULL;
    pthread_mutex_lock(&lock);
    timer *t = context_lives(c) ? c.record->spare_timers : NULL;
    if (t) c.record->spare_timers = t->next;
    pthread_mutex_unlock(&lock);
    pthread_rwlock_unlock(&c.record->ending);
    return t ?: make_timer(c);
}

void timer_give_back(timer *t) {
    pthread_mutex_lock(&lock);
    if (context_lives(t->context)) {
        t->next = t->context.record->spare_timers;
        t->context.record->spare_timers = t;
    } else {
        free(t);
    }
    pthread_mutex_unlock(&lock);
}

/* The end of a context. These take NULL for one that the shim has never used. */

static context_record *before_end(handle context) {
    context_record *c = record_find(&contexts, context);
    if (c) pthread_rwlock_wrlock(&c->ending);
    return c;
}

/* What is over by now is reported while its events can still be asked. */
static context_record *before_sure_end(handle context) {
    if (watches_open && record_find(&contexts, context)) watcher_sweep();
    return before_end(context);
}

static void after_end(context_record *c, bool has_ended) {
    if (has_ended) kernels_doubt();
    if (c && has_ended) {
        pthread_mutex_lock(&lock);
        c->life = 0;
        for (timer *t; (t = c->spare_timers); free(t)) c->spare_timers = t->next;
        pthread_mutex_unlock(&lock);
    }
    if (c) pthread_rwlock_unlock(&c->ending);
}

/* With a sticky error the call fails, and may have destroyed the context all the same. */
int on_context_destroy(cuCtxDestroy_call destroy, handle context) {
    context_record *c = before_sure_end(context);
    int status = destroy(context);
    after_end(c, true);
    return status;
}

int on_green_context_destroy(cuGreenCtxDestroy_call destroy, handle green) {
    handle context = NULL;
    if (green) driver.cuCtxFromGreenCtx(&context, green);
    context_record *c = before_sure_end(context);
    int status = destroy(green);
    after_end(c, true);
    return status;
}

/* Primary contexts. */

static pthread_mutex_t *lock_primary(int device) {
    pthread_mutex_t *primary_lock = &primary_locks[(unsigned)device % MAX_DEVICES];
    pthread_mutex_lock(primary_lock);
    return primary_lock;
}

static bool is_primary_active(int device) {
    unsigned flags;
    int is_active;
    return !driver.cuDevicePrimaryCtxGetState(device, &flags, &is_active) && is_active;
}

/* Retaining an inactive one would create it. */
static handle primary_context(int device) {
    handle context;
    if (!is_primary_active(device) || driver.cuDevicePrimaryCtxRetain(&context, device)) return NULL;
    (driver.cuDevicePrimaryCtxRelease_v2 ?: driver.cuDevicePrimaryCtxRelease)(device);
    return context;
}

int on_primary_retain(cuDevicePrimaryCtxRetain_call retain, handle *context, int device) {
    pthread_mutex_t *held = lock_primary(device);
    int status = retain(context, device);
    pthread_mutex_unlock(held);
    return status;
}

int on_primary_reset(cuDevicePrimaryCtxReset_call reset, int device) {
    pthread_mutex_t *held = lock_primary(device);
    context_record *c = before_sure_end(primary_context(device));
    int status = reset(device);
    after_end(c, true);
    pthread_mutex_unlock(held);
    return status;
}

/* Only the last release ends it. Some programs make one after every launch, so none waits for the watcher. */
int on_primary_release(cuDevicePrimaryCtxRelease_call release, int device) {
    pthread_mutex_t *held = lock_primary(device);
    context_record *c = before_end(primary_context(device));
    int status = release(device);
    after_end(c, !is_primary_active(device));
    pthread_mutex_unlock(held);
    return status;
}

/* No context lives on in a child, and a lock's holder may not have. */
void contexts_after_fork(void) {
    records_clear(&contexts);
    pthread_mutex_init(&lock, NULL);
    for (int i = 0; i < MAX_DEVICES; i++) pthread_mutex_init(&primary_locks[i], NULL);
}
