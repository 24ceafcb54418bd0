#include "connect.h"

#include <stddef.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "start.h"
#include "wire.h"

enum { BACKLOG = 1024, CONNECT_TRIES = 20, CONNECT_PAUSE_US = 1000 };

const char *limit_too_low(void) {
    struct rlimit limit;
#define CHECK_LIMIT(resource, least, cause) \
    if (!getrlimit(resource, &limit) && limit.rlim_cur < least) return cause;
    LEAST_LIMITS(CHECK_LIMIT)
    return NULL;
}

static bool is_this_users(int fd) {
    struct ucred peer = {.uid = -1};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.uid == geteuid();
}

static socklen_t find_address(const char *job, struct sockaddr_un *name) {
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    return offsetof(struct sockaddr_un, sun_path) + 1 + snprintf(name->sun_path + 1, 100, "%.90s", job);
}

/* Whoever can bind the job's address starts the governor and hands it the socket, so nobody waits for it to load. */
descriptor connect_to_governor(const char *job, const char *command) {
    struct sockaddr_un name;
    socklen_t size = find_address(job, &name);
    const struct sockaddr *address = (struct sockaddr *)&name;

    descriptor listener = descriptor_take(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    descriptor own = descriptor_take(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    bool is_first = command && !bind(listener.number, address, size) && !listen(listener.number, BACKLOG);
    for (int tries = 0; connect(own.number, address, size) && tries < CONNECT_TRIES; tries++) usleep(CONNECT_PAUSE_US);
    if (is_first) start_governor(command, listener.number);
    descriptor_close(&listener);

    if (!is_this_users(own.number)) descriptor_close(&own);
    return own;
}

void rouse_governor(const char *job) {
    struct sockaddr_un name;
    socklen_t size = find_address(job, &name);
    descriptor own = descriptor_take(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    (void)!connect(own.number, (struct sockaddr *)&name, size);
    descriptor_close(&own);
}
