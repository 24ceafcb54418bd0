#include "link.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "clock.h"
#include "connect.h"
#include "say.h"

enum { MAX_UNSENT_BYTES = 64 << 20, COUNTS_BYTES = MAX_SLOTS * sizeof(uint64_t) };
static const int64_t PATIENCE_NS = 5 * SECOND_NS; /* with a governor that owes an answer and says nothing at all */
enum { PATIENCE_STEPS = 50 };                     /* in which it is used up */

/* Between the watcher's checks that the descriptors are still its own, and between its rounds once they are not. */
enum { CHECK_EVERY_NS = SECOND_NS, UNWOKEN_ROUND_NS = SECOND_NS / 50 };
static const char CLOSED[] = "the application closed clfreq's socket";

/* A thread that waits in link_ask. */
typedef struct asker {
    struct asker *next;
    unsigned ticket;
    bool answered;
} asker;

_Atomic uint64_t *launch_counts;
_Atomic bool link_is_up, link_is_behind, link_has_failed, link_is_impatient;

static descriptor governor = {.number = -1}, woken = {.number = -1}, waker = {.number = -1};
static const char *job_name;
static _Atomic bool strict;
static _Atomic unsigned tickets, pumps;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the five below */
static pthread_cond_t answered = PTHREAD_COND_INITIALIZER;
static asker *askers;
static text unsent;
static size_t sent_bytes; /* from the front of `unsent` */
static int64_t send_by_ns;

/* The watcher's own. */
static _Atomic int64_t silent_ns; /* which others read */
static int64_t check_at_ns, pumped_ns;
static bool can_be_woken;
static char received[4096];
static size_t received_bytes;

void link_set_strict(bool value) { strict = value; }
unsigned link_ticket(void) { return ++tickets; }
bool link_has_timed_out(void) { return silent_ns > PATIENCE_NS; }

static void drop_unsent(void) {
    free(unsent.bytes);
    unsent = (text){0};
    sent_bytes = 0;
}

void link_go_down(const char *cause) {
    pthread_mutex_lock(&lock);
    bool was_up = atomic_exchange(&link_is_up, false);
    if (was_up && cause) {
        char line[200];
        snprintf(line, sizeof line, "%s%s", cause, strict ? " (CLFREQ_STRICT=1)" : "; running on at stock clocks");
        say(line);
        if (strict) link_has_failed = true;
    }
    if (was_up) shutdown(descriptor_number(&governor), SHUT_RDWR);
    drop_unsent();
    pthread_cond_broadcast(&answered);
    pthread_mutex_unlock(&lock);
}

void link_wake(void) {
    if (send(descriptor_number(&waker), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno == EBADF) link_go_down(CLOSED);
}

/* Opening. */

/* A later link maps over the same addresses, which other threads may be about to use. */
static bool map_counts(int memory) {
    if (ftruncate(memory, COUNTS_BYTES)) return false;
    int flags = MAP_SHARED | (launch_counts ? MAP_FIXED : 0);
    void *mapped = mmap((void *)launch_counts, COUNTS_BYTES, PROT_READ | PROT_WRITE, flags, memory, 0);
    if (mapped == MAP_FAILED) return false;
    launch_counts = mapped;
    return true;
}

/* One byte, with the counts' memory attached. */
static bool send_hello(int memory) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof memory)];
    } rights = {.bytes = {0}};
    rights.header.cmsg_len = CMSG_LEN(sizeof memory);
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), &memory, sizeof memory);
    struct iovec version = {&(char){PROTOCOL_VERSION}, 1};
    struct msghdr hello = {
        .msg_iov = &version, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    return sendmsg(governor.number, &hello, MSG_NOSIGNAL) == 1;
}

static bool share_counts(void) {
    int memory = memfd_create("clfreq-counts", MFD_CLOEXEC);
    bool shared = map_counts(memory) && send_hello(memory);
    close(memory);
    return shared;
}

static bool open_wake_ups(void) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return false;
    woken = descriptor_take(ends[0]);
    waker = descriptor_take(ends[1]);
    return can_be_woken = true;
}

static void close_descriptors(void) {
    descriptor_close(&governor);
    descriptor_close(&woken);
    descriptor_close(&waker);
}

/* Returns the cause of a failure, or NULL. */
static const char *reach_governor(const char *job, const char *command) {
    const char *cause = limit_too_low();
    if (cause) return cause;
    if (!open_wake_ups()) return "no descriptor is free";
    governor = connect_to_governor(job, command);
    return governor.number >= 0 && share_counts() ? NULL : "the governor cannot be reached";
}

bool link_open(const char *job, const char *command) {
    close_descriptors();
    job_name = job;
    const char *cause = reach_governor(job, command);
    link_has_failed = link_is_behind = false;
    link_is_up = true;
    silent_ns = 0;
    received_bytes = 0;
    if (cause) link_go_down(cause);
    return link_is_up;
}

/* Sending. */

text link_message(const char *op) {
    text message = {0};
    text_print(&message, "{\"op\":\"%s\"", op);
    return message;
}

static void append(text *message, const void *bytes, size_t length, urgency how) {
    int64_t deadline_ns = now_ns() + (how == URGENT ? 0 : BATCH_NS);
    pthread_mutex_lock(&lock);
    bool is_sooner = !unsent.length || deadline_ns < send_by_ns;
    if (link_is_up && !message->broken) {
        text_add(&unsent, message->bytes, message->length);
        text_add_string(&unsent, "}\n");
        text_add(&unsent, bytes, length);
        if (is_sooner) send_by_ns = deadline_ns;
    }
    bool is_lost = message->broken || unsent.broken || unsent.length - sent_bytes > MAX_UNSENT_BYTES;
    pthread_mutex_unlock(&lock);
    free(message->bytes);
    if (is_lost) link_go_down("the governor does not keep up");
    if (is_sooner && how == URGENT) link_wake();
}

void link_send(text *message, urgency how) { append(message, NULL, 0, how); }
void link_send_with_bytes(text *message, const void *bytes, size_t length) { append(message, bytes, length, URGENT); }

bool link_has_room(size_t length) {
    pthread_mutex_lock(&lock);
    bool has_room = unsent.length + length <= MAX_UNSENT_BYTES / 2;
    pthread_mutex_unlock(&lock);
    return has_room;
}

/* With the lock held. The watcher bounds the wait for the governor. This bounds the wait for a watcher that a driver
 * has blocked. */
static void await_answer(const asker *me) {
    for (unsigned idle_steps = 0; link_is_up && !me->answered && !link_is_impatient && idle_steps < PATIENCE_STEPS;) {
        unsigned pumps_before = pumps;
        struct timespec until = as_timespec(read_clock_ns(CLOCK_REALTIME) + PATIENCE_NS / PATIENCE_STEPS);
        pthread_cond_timedwait(&answered, &lock, &until);
        idle_steps = pumps == pumps_before ? idle_steps + 1 : 0;
    }
}

void link_ask(const char *op) {
    asker me = {.ticket = link_ticket()};
    pthread_mutex_lock(&lock);
    me.next = askers;
    askers = &me;
    pthread_mutex_unlock(&lock);

    text message = link_message(op);
    text_print(&message, ",\"ticket\":%u", me.ticket);
    link_send(&message, URGENT);
    if (link_is_up) rouse_governor(job_name);

    pthread_mutex_lock(&lock);
    await_answer(&me);
    asker **place = &askers;
    while (*place != &me) place = &(*place)->next;
    *place = me.next;
    pthread_mutex_unlock(&lock);
}

/* With the lock held. Sends what the socket will take, and returns whether that was all. */
static bool flush(void) {
    if (!unsent.length) return true;
    ssize_t sent = send(descriptor_number(&governor), unsent.bytes + sent_bytes, unsent.length - sent_bytes,
                        MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent <= 0) return false;
    if (sent_bytes) silent_ns = 0; /* the governor has made room, so it is reading */
    sent_bytes += sent;
    if (sent_bytes < unsent.length) return false;
    drop_unsent();
    return true;
}

void link_flush(void) {
    pthread_mutex_lock(&lock);
    if (link_is_up) flush();
    pthread_mutex_unlock(&lock);
}

/* Receiving. */

/* What follows a line's first word, or NULL if that is another word. */
static const char *after_word(const char *line, const char *word) {
    size_t length = strlen(word);
    return !strncmp(line, word, length) && line[length] == ' ' ? line + length + 1 : NULL;
}

/* A new glibc turns strtoul into a name that other C libraries lack. */
static unsigned number_in(const char *digits) {
    unsigned number = 0;
    while (*digits >= '0' && *digits <= '9') number = 10 * number + (*digits++ - '0');
    return number;
}

static void obey(const char *line, void (*on_go)(unsigned)) {
    const char *rest;
    if ((rest = after_word(line, ANSWER_GO))) {
        unsigned ticket = number_in(rest);
        pthread_mutex_lock(&lock);
        for (asker *a = askers; a; a = a->next) a->answered |= a->ticket == ticket;
        pthread_cond_broadcast(&answered);
        pthread_mutex_unlock(&lock);
        on_go(ticket);
    } else if ((rest = after_word(line, ANSWER_SAY))) {
        say(rest);
    } else if (!strcmp(line, ANSWER_FAIL)) {
        link_has_failed = true;
    } else if (!strcmp(line, ANSWER_OFF)) {
        link_go_down(NULL);
    }
}

/* Any line ends the governor's silence, which is all that ANSWER_WAIT is for. */
static void receive(void (*on_go)(unsigned)) {
    ssize_t got = recv(governor.number, received + received_bytes, sizeof received - received_bytes, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (got <= 0) {
        link_go_down("the governor died");
        return;
    }
    silent_ns = 0;
    received_bytes += got;
    char *line = received;
    for (char *end; (end = memchr(line, '\n', received + received_bytes - line)); line = end + 1) {
        *end = 0;
        obey(line, on_go);
    }
    received_bytes -= line - received;
    memmove(received, line, received_bytes);
}

static void take_wake_ups(void) {
    char bytes[64];
    recv(woken.number, bytes, sizeof bytes, MSG_DONTWAIT);
}

static void check_descriptors(int64_t now) {
    check_at_ns = now + CHECK_EVERY_NS;
    can_be_woken = descriptor_is_intact(&woken) && descriptor_is_intact(&waker);
    if (!can_be_woken || !descriptor_is_intact(&governor)) link_go_down(CLOSED);
}

static void poll_until(struct pollfd *fds, nfds_t count, int64_t until_ns) {
    struct timespec left = as_timespec(max_ns(0, until_ns - now_ns()));
    ppoll(fds, count, &left, NULL);
}

bool link_can_wait(int64_t until_ns) {
    pthread_mutex_lock(&lock);
    bool has_work = askers || (unsent.length && send_by_ns <= until_ns);
    pthread_mutex_unlock(&lock);
    return !has_work && until_ns < pumped_ns + BATCH_NS;
}

void link_pump(int64_t until_ns, bool awaits_answer, void (*on_go)(unsigned)) {
    int64_t began_ns = pumped_ns = now_ns();
    pumps++;
    pthread_mutex_lock(&lock);
    bool is_full = link_is_up && began_ns >= send_by_ns && !flush();
    if (unsent.length && !is_full) until_ns = min_ns(until_ns, send_by_ns);
    bool is_owed = link_is_up && (awaits_answer || askers || is_full);
    pthread_mutex_unlock(&lock);
    link_is_behind = is_full;
    if (is_owed) until_ns = min_ns(until_ns, began_ns + PATIENCE_NS / PATIENCE_STEPS);
    until_ns = min_ns(until_ns, can_be_woken ? check_at_ns : began_ns + UNWOKEN_ROUND_NS);

    /* Polling a number that has become the application's does no harm. Reading from it would. */
    struct pollfd fds[] = {{.fd = can_be_woken ? woken.number : -1, .events = POLLIN},
                           {.fd = link_is_up ? governor.number : -1, .events = POLLIN | (is_full ? POLLOUT : 0)}};
    poll_until(fds, 2, until_ns);
    int64_t now = now_ns();
    if (fds[0].revents || fds[1].revents || now >= check_at_ns) check_descriptors(now);
    if (fds[0].revents && can_be_woken) take_wake_ups();
    if (!link_is_up) return;

    /* Time for which this process itself was stopped is not the governor's silence. */
    silent_ns = is_owed ? silent_ns + min_ns(now - began_ns, PATIENCE_NS / 10) : 0;
    if (fds[1].revents & ~POLLOUT) receive(on_go);
    if (link_has_timed_out()) link_go_down("the governor does not answer");
}

/* Closing. */

static bool await_room(void) {
    struct pollfd room = {.fd = descriptor_number(&governor), .events = POLLOUT};
    if (room.fd >= 0 && !link_is_impatient) poll_until(&room, 1, now_ns() + PATIENCE_NS - silent_ns);
    return room.revents == POLLOUT;
}

void link_close(void) {
    pthread_mutex_lock(&lock);
    while (link_is_up && !flush() && await_room()) continue;
    pthread_mutex_unlock(&lock);
    link_go_down(NULL);
}

/* The child must not keep the parent's job alive, nor count into the parent's memory. */
void link_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&answered, NULL);
    close_descriptors();
    link_is_up = link_has_failed = false;
    silent_ns = 0;
    unsent = (text){0}; /* not freed: another thread may have been growing it */
    sent_bytes = 0;
    askers = NULL;
    int private_zeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (launch_counts) mmap((void *)launch_counts, COUNTS_BYTES, PROT_READ | PROT_WRITE, private_zeros, -1, 0);
}
