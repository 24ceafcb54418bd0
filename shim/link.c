/* Messages go out as lines of JSON, some followed by raw bytes. Lines of text come back. The application's threads
 * only append to a buffer: the watcher's thread does all the waiting. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

enum { PROTOCOL_VERSION = 1, MAX_UNSENT_BYTES = 64 << 20, COUNTS_BYTES = MAX_SLOTS * sizeof(uint64_t) };
static const int64_t PATIENCE_NS = 5000000000; /* with a governor that owes an answer and says nothing at all */
static const int64_t BATCH_NS = 10000000;      /* how long a message that is not urgent may wait for others */

typedef struct asker {
    struct asker *next;
    unsigned ticket;
    bool answered;
} asker;

_Atomic uint64_t *launch_counts;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t answered = PTHREAD_COND_INITIALIZER;
static int governor = -1, wake[2] = {-1, -1};
static _Atomic bool up, failed, strict;
static _Atomic unsigned tickets, pumps;
static text unsent;
static size_t sent_bytes;
static int64_t send_by_ns, silent_ns;
static asker *askers;
static char received[4096];
static size_t received_bytes;

bool link_is_up(void) { return up; }
bool link_has_failed(void) { return failed; }
void link_set_strict(bool value) { strict = value; }
unsigned link_ticket(void) { return ++tickets; }
void link_wake(void) { send(wake[1], "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

static void go_down(const char *cause) {
    char line[200];
    pthread_mutex_lock(&lock);
    bool was_up = atomic_exchange(&up, false);
    if (was_up && cause) {
        snprintf(line, sizeof line, "%s%s", cause, strict ? " (CLFREQ_STRICT=1)" : "; running on at stock clocks");
        say(line);
        failed |= strict;
    }
    if (was_up) shutdown(governor, SHUT_RDWR);
    free(unsent.bytes);
    unsent = (text){0};
    sent_bytes = 0;
    pthread_cond_broadcast(&answered);
    pthread_mutex_unlock(&lock);
}

/* Out of the way of the low numbers, which applications close and reuse without asking. */
static int move_high(int fd) {
    int high = fcntl(fd, F_DUPFD_CLOEXEC, 500);
    return high < 0 ? fd : (close(fd), high);
}

/* Relative paths in clfreq's variables mean the folder that the process began in. */
static char first_folder[PATH_MAX] = ".";
__attribute__((constructor)) static void note_first_folder(void) {
    int saved_errno = errno;
    if (!getcwd(first_folder, sizeof first_folder)) strcpy(first_folder, ".");
    errno = saved_errno;
}

/* The shell puts the governor in the background and returns, so it is no child of the application's. */
static void start_governor(const char *command, int listener) {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    pid_t shell;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, listener, 3);
    for (int fd = 0; fd < 3; fd++) posix_spawn_file_actions_addopen(&files, fd, "/dev/null", O_RDWR, 0);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    char *words[] = {"sh", "-c", "cd \"$0\"; eval \"$1\"", first_folder, (char *)command, NULL};
    if (!posix_spawn(&shell, "/bin/sh", &files, &attributes, words, environ))
        while (waitpid(shell, NULL, 0) < 0 && errno == EINTR) continue;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
}

/* Whoever can bind the job's address starts the governor and hands it the socket, so nobody waits for it to load. */
static int connect_to(const char *job, const char *command) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + snprintf(address.sun_path + 1, 100, "%.90s", job);
    int listener = move_high(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    int fd = move_high(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    bool first = command && !bind(listener, (struct sockaddr *)&address, size) && !listen(listener, 1024);
    struct ucred peer = {.uid = -1};
    for (int tries = 0; connect(fd, (struct sockaddr *)&address, size) && tries < 20; tries++) usleep(1000);
    if (first) start_governor(command, listener);
    close(listener);
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.uid == geteuid() ? fd : (close(fd), -1);
}

static bool share_counts(void) {
    int memory = memfd_create("clfreq-counts", MFD_CLOEXEC);
    /* A later link maps over the same addresses, which other threads may be about to use. */
    void *mapped = ftruncate(memory, COUNTS_BYTES) ? MAP_FAILED
                                                   : mmap((void *)launch_counts, COUNTS_BYTES, PROT_READ | PROT_WRITE,
                                                          MAP_SHARED | (launch_counts ? MAP_FIXED : 0), memory, 0);
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof memory)];
    } rights = {.bytes = {0}};
    struct iovec version = {&(char){PROTOCOL_VERSION}, 1};
    struct msghdr hello = {
        .msg_iov = &version, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    rights.header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof memory), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&rights.header), &memory, sizeof memory);
    if (mapped != MAP_FAILED) launch_counts = mapped;
    bool shared = mapped != MAP_FAILED && sendmsg(governor, &hello, MSG_NOSIGNAL) == 1;
    close(memory);
    return shared;
}

bool link_open(const char *job, const char *command) {
    if (wake[0] < 0 && !socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, wake)) {
        wake[0] = move_high(wake[0]);
        wake[1] = move_high(wake[1]);
    }
    if (governor >= 0) close(governor);
    governor = connect_to(job, command);
    failed = false;
    up = true;
    silent_ns = 0;
    received_bytes = 0;
    if (wake[0] < 0 || governor < 0 || !share_counts()) go_down("the governor cannot be reached");
    return up;
}

void link_send(text *message, const void *blob, size_t length, bool urgent) {
    int64_t send_by = now_ns() + (urgent ? 0 : BATCH_NS);
    pthread_mutex_lock(&lock);
    bool sooner = !unsent.length || send_by < send_by_ns;
    if (up) {
        text_add(&unsent, message->bytes, message->broken ? 0 : message->length);
        text_add(&unsent, "\n", 1);
        text_add(&unsent, blob, length);
        if (sooner) send_by_ns = send_by;
    }
    bool lost = message->broken || unsent.broken || unsent.length - sent_bytes > MAX_UNSENT_BYTES;
    pthread_mutex_unlock(&lock);
    free(message->bytes);
    if (lost) go_down("the governor does not keep up");
    if (sooner && urgent) link_wake();
}

void link_ask(const char *op) {
    asker me = {.ticket = link_ticket()};
    text message = {0};
    text_print(&message, "{\"op\":\"%s\",\"ticket\":%u}", op, me.ticket);
    pthread_mutex_lock(&lock);
    me.next = askers;
    askers = &me;
    pthread_mutex_unlock(&lock);
    link_send(&message, NULL, 0, true);
    pthread_mutex_lock(&lock);
    /* The watcher bounds the wait for the governor. This bounds the wait for a watcher that a driver has blocked. */
    for (unsigned seen = pumps - 1; up && !me.answered && seen != pumps;) {
        struct timespec until = {time(NULL) + PATIENCE_NS / 1000000000, 0};
        seen = pumps;
        while (up && !me.answered && !pthread_cond_timedwait(&answered, &lock, &until)) continue;
    }
    asker **place = &askers;
    while (*place != &me) place = &(*place)->next;
    *place = me.next;
    pthread_mutex_unlock(&lock);
}

static void obey(const char *line, void (*on_go)(unsigned)) {
    if (!strncmp(line, "go ", 3)) {
        unsigned ticket = strtoul(line + 3, NULL, 10);
        pthread_mutex_lock(&lock);
        for (asker *a = askers; a; a = a->next) a->answered |= a->ticket == ticket;
        pthread_cond_broadcast(&answered);
        pthread_mutex_unlock(&lock);
        on_go(ticket);
    } else if (!strncmp(line, "say ", 4)) {
        say(line + 4);
    } else if (!strcmp(line, "fail")) {
        failed = true;
    } else if (!strcmp(line, "off")) {
        go_down(NULL);
    }
}

static void receive(void (*on_go)(unsigned)) {
    ssize_t got = recv(governor, received + received_bytes, sizeof received - received_bytes, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (got <= 0) return go_down("the governor died");
    silent_ns = 0;
    received_bytes += got;
    char *line = received;
    for (char *end; (end = memchr(line, '\n', received + received_bytes - line)); line = end + 1) {
        *end = 0;
        obey(line, on_go);
    }
    memmove(received, line, received_bytes -= line - received);
}

/* Returns how long until there is something to send: zero if the socket is full, and negative if nothing waits. */
static int64_t flush(int64_t now) {
    if (unsent.length && now >= send_by_ns) {
        ssize_t sent =
            send(governor, unsent.bytes + sent_bytes, unsent.length - sent_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent > 0 && sent_bytes) silent_ns = 0; /* it has made room, so it is reading */
        if (sent > 0 && (sent_bytes += sent) == unsent.length) {
            free(unsent.bytes);
            unsent = (text){0};
            sent_bytes = 0;
        }
    }
    return !unsent.length ? -1 : now >= send_by_ns ? 0 : send_by_ns - now;
}

void link_pump(int64_t timeout_ns, bool awaits_answer, void (*on_go)(unsigned)) {
    int64_t before = now_ns();
    pumps++;
    pthread_mutex_lock(&lock);
    int64_t next_ns = up ? flush(before) : -1;
    bool waiting = up && (awaits_answer || askers || !next_ns);
    pthread_mutex_unlock(&lock);
    if (next_ns > 0 && (timeout_ns < 0 || next_ns < timeout_ns)) timeout_ns = next_ns;
    if (waiting && timeout_ns < 0) timeout_ns = PATIENCE_NS / 50;
    struct pollfd fds[] = {{wake[0], POLLIN, 0}, {up ? governor : -1, POLLIN | (next_ns ? 0 : POLLOUT), 0}};
    ppoll(fds, 2, timeout_ns < 0 ? NULL : &(struct timespec){0, timeout_ns}, NULL);
    /* Time for which this process itself was stopped is not the governor's silence. */
    int64_t passed = now_ns() - before;
    silent_ns = waiting ? silent_ns + (passed < PATIENCE_NS / 10 ? passed : PATIENCE_NS / 10) : 0;
    if (fds[0].revents && recv(wake[0], (char[64]){0}, 64, MSG_DONTWAIT) < 0 && errno != EAGAIN) {
        go_down("the application closed clfreq's socket");
        usleep(10000);
    }
    if (fds[1].revents & ~POLLOUT) receive(on_go);
    if (silent_ns > PATIENCE_NS) go_down("the governor does not answer");
}

void link_close(void) {
    pthread_mutex_lock(&lock);
    struct pollfd room = {governor, POLLOUT, 0};
    while (up && !flush(INT64_MAX) && poll(&room, 1, PATIENCE_NS / 1000000) > 0 && room.revents == POLLOUT) continue;
    pthread_mutex_unlock(&lock);
    go_down(NULL);
}

/* The child must not keep the parent's job alive, nor count into the parent's memory. */
void link_after_fork(void) {
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&answered, NULL);
    for (int i = 0, fds[] = {governor, wake[0], wake[1]}; i < 3; i++)
        if (fds[i] >= 0) close(fds[i]);
    governor = wake[0] = wake[1] = -1;
    up = failed = false;
    unsent = (text){0};
    sent_bytes = 0;
    askers = NULL;
    if (launch_counts)
        mmap((void *)launch_counts, COUNTS_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
             0);
}
