#include "session.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "clock.h"
#include "launches.h"
#include "link.h"
#include "records.h"
#include "say.h"
#include "settings.h"
#include "watcher.h"

static const ino_t HOSTS_PID_NAMESPACE = 0xEFFFFFFC;

_Atomic session_stage session_state;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static session_tap *taps;
static char job[96], *start_command;
static bool is_connected, is_from_python, has_own_job, failed_on_leaving;
static _Atomic bool is_exiting;

/* The lock is held through waits, in which a signal's handler may call exit(). */
static _Atomic pthread_t lock_holder;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
    lock_holder = pthread_self();
}

static void drop_lock(void) {
    lock_holder = 0;
    pthread_mutex_unlock(&lock);
}

void session_add_tap(session_tap *tap) {
    tap->next = taps;
    taps = tap;
    for (; tap; tap = tap->next) tap->choice = TAP_UNDECIDED;
}

/* A value that names no tap leaves all on, so that the governor can object to it. */
void session_choose(session_tap *tap) {
    const char *named = getenv(SETTING_VARIABLES[SETTING_APIS]);
    bool names_any = false;
    for (const session_tap *one = taps; named && one; one = one->next) names_any |= strcasestr(named, one->api) != NULL;
    tap->choice = !names_any || strcasestr(named, tap->api) ? TAP_WANTED : TAP_UNWANTED;
}

static void make_taps_forget(bool is_new_governor) {
    for (session_tap *tap = taps; tap; tap = tap->next) {
        tap->choice = TAP_UNDECIDED;
        tap->forget(is_new_governor);
    }
}

/* Ending. */

static void lose_patience(int signal_number) { link_is_impatient = signal_number == SIGINT; }

/* The governor answers once the clocks are back and the report is written. Ctrl-C ends the wait even where the
 * application handles it, as Python does. */
static void leave(void) {
    struct sigaction theirs, ours = {.sa_handler = lose_patience, .sa_flags = SA_RESTART};
    sigaction(SIGINT, NULL, &theirs);
    bool is_handled = theirs.sa_handler != SIG_DFL && theirs.sa_handler != SIG_IGN;
    if (is_handled) sigaction(SIGINT, &ours, NULL);
    bool had_failed = link_has_failed;
    link_ask(OP_LEAVE);
    failed_on_leaving = link_has_failed && !had_failed;
    if (is_handled) sigaction(SIGINT, &theirs, NULL);
}

/* Without the lock, since the handler may exit. */
static void pass_on_interrupt(void) {
    if (atomic_exchange(&link_is_impatient, false)) raise(SIGINT);
}

/* In a container, this process's end may bring about the namespace's, and that kills the helpers that it has started.
 */
static bool helpers_are_sure_to_live_on(void) {
    struct stat namespace;
    return !has_own_job || (!stat("/proc/self/ns/pid", &namespace) && namespace.st_ino == HOSTS_PID_NAMESPACE);
}

/* With the lock held. */
static void disconnect(void) {
    if (!is_connected) return;
    watcher_open_gates();
    /* A driver that is still at work when it is torn down can crash, and a pause would change the odds. */
    if (!is_exiting || !watches_open || current_settings->strict || !helpers_are_sure_to_live_on()) leave();
    link_close();
    watcher_stop();
    is_connected = false;
}

void session_end(bool for_good) {
    take_lock();
    if (for_good)
        session_state = SESSION_OFF;
    else if (session_is_on())
        session_state = SESSION_WANTED;
    disconnect();
    drop_lock();
    pass_on_interrupt();
}

/* exit() runs its thread's destructors before any exit handler, so the driver is still whole during this wait. */
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *library) __attribute__((weak));
static void before_exit_handlers(void *unused) {
    (void)unused;
    is_exiting = true;
    if (!pthread_equal(lock_holder, pthread_self())) session_end(true);
}

static void at_exit(void) {
    before_exit_handlers(NULL);
    /* A program that ignores error codes must not seem to succeed. Python has raised, unless this is the first it
     * could have heard. */
    if (is_from_python ? failed_on_leaving : link_has_failed || launches_were_refused()) {
        fflush(NULL);
        _exit(1);
    }
}

static void after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    lock_holder = 0;
    records_after_fork();
    link_after_fork();
    watcher_after_fork();
    launches_after_fork();
    for (session_tap *tap = taps; tap; tap = tap->next) tap->after_fork();
    is_connected = false;
    if (session_is_on()) session_state = SESSION_WANTED;
}

/* Beginning. The static functions are called with the lock held, but for those that register handlers. */

/* pthread_atfork is linked in as a call to this, which musl lacks. Every musl program would then fail to load. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *library) __attribute__((weak));
static void register_fork_handler(void) {
    if (__register_atfork) {
        __register_atfork(NULL, NULL, after_fork, NULL);
        return;
    }
    __typeof__(pthread_atfork) *by_name = dlsym(RTLD_DEFAULT, "pthread_atfork");
    if (by_name) by_name(NULL, NULL, after_fork);
}

/* Without the lock: this takes the dynamic loader's, which a constructor that calls the driver holds. */
static void register_handlers_once(void) {
    static _Atomic bool is_registered;
    if (atomic_exchange(&is_registered, true)) return;
    atexit(at_exit);
    bool is_main_thread = syscall(SYS_gettid) == getpid();
    if (__cxa_thread_atexit_impl && is_main_thread) __cxa_thread_atexit_impl(before_exit_handlers, NULL, &lock);
    register_fork_handler();
}

static void connect_once(void) {
    if (is_connected) return;
    say_note_standard_error();
    make_taps_forget(true);
    launches_forget();
    if (link_open(job, start_command) && !watcher_start()) link_go_down("cannot start a thread");
    is_connected = true;
}

static void announce_settings(void) {
    text message = link_message(OP_CONFIGURE);
    text_add_string(&message, ",\"settings\":");
    text_add_string(&message, current_settings->json);
    link_send(&message, URGENT);
}

static session_stage decide(const char *policy, const char *slowdown, const char *mode) {
    return settings_use(policy, slowdown, mode) && !current_settings->is_off ? SESSION_WANTED : SESSION_OFF;
}

static void decide_from_environment(void) {
    const char *policy = getenv(SETTING_VARIABLES[SETTING_POLICY]);
    const char *slowdown = getenv(SETTING_VARIABLES[SETTING_MAX_SLOWDOWN]);
    const char *mode = getenv(SETTING_VARIABLES[SETTING_MODE]);
    session_state = settings_ask_for_clfreq(policy, mode) ? decide(policy, slowdown, mode) : SESSION_OFF;
    if (start_command) return; /* it has been armed */

    const char *given_job = getenv("_CLFREQ_JOB"), *command = getenv("_CLFREQ_GOVERNOR");
    if (given_job)
        snprintf(job, sizeof job, "%s", given_job);
    else
        snprintf(job, sizeof job, "clfreq-%d-%llx", getpid(), (long long)now_ns());
    has_own_job = !given_job;
    start_command = command ? strdup(command) : NULL;
}

bool session_connect(void) {
    int saved_errno = errno;
    take_lock();
    if (session_state == SESSION_UNDECIDED) decide_from_environment();
    drop_lock();
    if (session_state == SESSION_WANTED) register_handlers_once();
    take_lock();
    if (session_state == SESSION_WANTED) {
        connect_once();
        announce_settings();
        session_state = SESSION_ON;
    }
    drop_lock();
    errno = saved_errno;
    return session_is_on();
}

bool session_configure(const char *new_job, const char *command, const char *policy, const char *slowdown,
                       const char *mode) {
    take_lock();
    if (strcmp(job, new_job) || !link_is_up) disconnect();
    if (!session_is_on()) make_taps_forget(false);
    snprintf(job, sizeof job, "%s", new_job);
    free(start_command);
    start_command = strdup(command);
    is_from_python = true;
    session_state = decide(policy, slowdown, mode);
    bool may_hold_clocks = is_connected;
    drop_lock();
    pass_on_interrupt();

    if (!session_turns_on()) return true;
    if (may_hold_clocks && current_settings->observes) session_ask(OP_SYNC);
    if (!current_settings->strict) return true;
    link_ask(OP_ANALYSED);
    return !link_has_failed;
}

void session_arm(const char *new_job, const char *command) {
    take_lock();
    snprintf(job, sizeof job, "%s", new_job);
    free(start_command);
    start_command = strdup(command);
    has_own_job = !getenv("_CLFREQ_JOB");
    drop_lock();
}

tap_attachment session_attach(const char *api) {
    for (session_tap *tap = taps; tap; tap = tap->next)
        if (!strcmp(tap->api, api) && tap->attach && tap_is_wanted(tap)) return tap->attach();
    return TAP_READY;
}

/* In between. */

/* The link stays, so that the report can still be had and a later install() carries on. */
void session_pause(void) {
    take_lock();
    session_state = SESSION_OFF;
    if (is_connected) {
        watcher_open_gates();
        link_ask(OP_PAUSE);
    }
    drop_lock();
}

bool session_ask(const char *op) {
    if (link_is_up) {
        watcher_sweep();
        link_ask(op);
    }
    return link_has_timed_out();
}
