/* The shim is on if CLFREQ_POLICY is set at the first OpenCL call, or once clfreq.install() says so. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

enum { UNDECIDED, WANTED, ON, OFF };

typedef struct known_settings {
    settings settings;
    struct known_settings *next;
} known_settings;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int state;
static _Atomic(const settings *) current;
static known_settings *known; /* never freed: another thread may be using any of them */
static char job[96], *command;
static bool connected, from_python;
static _Atomic bool refused, is_exiting;

const settings *session_settings(void) { return current; }

bool session_refuses(void) { return current->strict && link_has_failed() && (refused = true); }

static bool is_word(const char *value, const char *word) {
    size_t length = strlen(word);
    while (value && isspace((unsigned char)*value)) value++;
    return value && !strncasecmp(value, word, length) && !value[length + strspn(value + length, " \t\r\n")];
}

/* The governor reads the values, and says what is wrong with them. The shim needs only these few facts at once. */
static bool use_settings(const char *policy, const char *slowdown, const char *mode) {
    const char *strict = getenv("CLFREQ_STRICT"), *switching = getenv("CLFREQ_SWITCH");
    const char *values[] = {policy, slowdown, mode, switching, getenv("CLFREQ_CLOCKS"), getenv("CLFREQ_HOST_WATTS"),
                            strict};
    text json = {0};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        char value[24];
        snprintf(value, sizeof value, "%s", values[i] ? values[i] : "");
        text_add(&json, i ? "," : "[", 1);
        text_quote(&json, value);
    }
    text_add(&json, "]", 2);
    known_settings *s = known;
    while (!json.broken && s && strcmp(s->settings.json, json.bytes)) s = s->next;
    if (!json.broken && !s && (s = calloc(1, sizeof *s))) {
        snprintf(s->settings.json, sizeof s->settings.json, "%s", json.bytes);
        s->settings.hash = hash_bytes(0, json.bytes, json.length);
        s->settings.strict = is_word(strict, "1") || is_word(strict, "true") || is_word(strict, "yes");
        s->settings.gated = is_word(switching, "launch") && !is_word(mode, "observe");
        s->next = known;
        known = s;
    }
    free(json.bytes);
    if (s) {
        current = &s->settings;
        link_set_strict(s->settings.strict);
    }
    return s && !is_word(mode, "off");
}

static void announce_settings(void) {
    text message = {0};
    text_print(&message, "{\"op\":\"settings\",\"settings\":");
    text_add(&message, current->json, strlen(current->json));
    text_add(&message, "}", 1);
    link_send(&message, NULL, 0, true);
}

/* With the lock held. The governor answers "leave" once the clocks are back and the report is written. */
static void disconnect(void) {
    if (!connected) return;
    watcher_open_gates();
    /* A driver that is still at work when it is torn down can crash, and a pause would change the odds. */
    if (!is_exiting || !watches_open) link_ask("leave");
    link_close();
    watcher_stop();
    connected = false;
}

void session_end(bool for_good) {
    pthread_mutex_lock(&lock);
    if (for_good || state == ON) state = for_good ? OFF : WANTED;
    disconnect();
    pthread_mutex_unlock(&lock);
}

/* exit() runs its thread's destructors before any exit handler, so the driver is still whole during this wait. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *library) __attribute__((weak));
static void before_exit_handlers(void *unused) {
    (void)unused;
    is_exiting = true;
    session_end(true);
}

static void at_exit(void) {
    before_exit_handlers(NULL);
    if (refused && !from_python) {
        fflush(NULL);
        _exit(1);
    } /* a program that ignores error codes must not seem to succeed */
}

static void after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    records_after_fork();
    link_after_fork();
    watcher_after_fork();
    launches_after_fork();
    connected = refused = false;
    if (state == ON) state = WANTED;
}

static void connect_once(void) {
    static bool registered;
    if (!registered) {
        registered = true;
        atexit(at_exit);
        if (__cxa_thread_atexit_impl && syscall(SYS_gettid) == getpid())
            __cxa_thread_atexit_impl(before_exit_handlers, NULL, &lock);
        pthread_atfork(NULL, NULL, after_fork);
    }
    if (connected) return;
    programs_recheck(true);
    launches_forget(true);
    if (link_open(job, command) && !watcher_start()) link_close();
    connected = true;
}

bool session_is_on(bool connect) {
    if (state >= ON || !connect) return state == ON;
    int saved_errno = errno;
    pthread_mutex_lock(&lock);
    if (state == UNDECIDED) {
        const char *policy = getenv("CLFREQ_POLICY"), *given = getenv("_CLFREQ_JOB"),
                   *start = getenv("_CLFREQ_GOVERNOR");
        state = policy && *policy && use_settings(policy, getenv("CLFREQ_MAX_SLOWDOWN"), getenv("CLFREQ_MODE")) ? WANTED
                                                                                                                : OFF;
        snprintf(job, sizeof job, "clfreq-%d-%llx", getpid(), (long long)now_ns());
        if (given) snprintf(job, sizeof job, "%s", given);
        command = start ? strdup(start) : NULL;
    }
    if (state == WANTED) {
        connect_once();
        announce_settings();
        state = ON;
    }
    pthread_mutex_unlock(&lock);
    errno = saved_errno;
    return state == ON;
}

bool session_configure(const char *new_job, const char *start, const char *policy, const char *slowdown,
                       const char *mode) {
    pthread_mutex_lock(&lock);
    if (strcmp(job, new_job) || !link_is_up()) disconnect();
    if (state != ON) {
        programs_recheck(false);
        launches_forget(false);
    } /* handles may have been reused meanwhile */
    snprintf(job, sizeof job, "%s", new_job);
    free(command);
    command = strdup(start);
    from_python = true;
    state = use_settings(policy, slowdown, mode) ? WANTED : OFF;
    bool may_hold_clocks = connected;
    pthread_mutex_unlock(&lock);
    if (!session_is_on(true)) return true;
    if (may_hold_clocks && is_word(mode, "observe")) link_ask("sync");
    if (!current->strict) return true;
    link_ask("analysed");
    return !link_has_failed();
}

/* The link stays, so that the report can still be had and a later install() carries on. */
void session_pause(void) {
    pthread_mutex_lock(&lock);
    state = OFF;
    if (connected) watcher_open_gates(), link_ask("pause");
    pthread_mutex_unlock(&lock);
}

void session_ask(const char *op) {
    if (link_is_up()) link_ask(op);
}
