#include "connect.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FIRST_HIGH_FD = 500, BACKLOG = 1024, CONNECT_TRIES = 20, CONNECT_PAUSE_US = 1000 };

int move_high(int fd) {
    int high = fcntl(fd, F_DUPFD_CLOEXEC, FIRST_HIGH_FD);
    if (high < 0) return fd;
    close(fd);
    return high;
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

static bool is_this_users(int fd) {
    struct ucred peer = {.uid = -1};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    return peer.uid == geteuid();
}

/* Whoever can bind the job's address starts the governor and hands it the socket, so nobody waits for it to load. */
int connect_to_governor(const char *job, const char *command) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int name_length = snprintf(name.sun_path + 1, 100, "%.90s", job);
    const struct sockaddr *address = (struct sockaddr *)&name;
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + name_length;

    int listener = move_high(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    int fd = move_high(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    bool is_first = command && !bind(listener, address, size) && !listen(listener, BACKLOG);
    for (int tries = 0; connect(fd, address, size) && tries < CONNECT_TRIES; tries++) usleep(CONNECT_PAUSE_US);
    if (is_first) start_governor(command, listener);
    close(listener);

    if (is_this_users(fd)) return fd;
    close(fd);
    return -1;
}
