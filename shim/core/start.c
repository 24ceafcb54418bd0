/* The shell's parent is a go-between: a child with no exit signal, which wait() does not see. An exec would give it
 * one again, so it cannot be the shell itself. */
#include "start.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdalign.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LISTENER_FD = 3, GO_BETWEEN_STACK_BYTES = 64 << 10 };

typedef struct {
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    const char *command;
} shell;

/* glibc's other name for clone. ThreadSanitizer takes any call by the usual one for a fork. */
extern __typeof__(clone) __clone __attribute__((weak));

/* Relative paths in clfreq's variables mean the folder that the process began in. */
static char first_folder[PATH_MAX] = ".";
__attribute__((constructor)) static void note_first_folder(void) {
    int saved_errno = errno;
    if (!getcwd(first_folder, sizeof first_folder)) strcpy(first_folder, ".");
    errno = saved_errno;
}

/* The go-between. Every signal is blocked in it. */

static void spawn(const shell *sh) {
    char *words[] = {"sh", "-c", "cd \"$0\"; eval \"$1\"", first_folder, (char *)sh->command, NULL};
    posix_spawn(&(pid_t){0}, "/bin/sh", &sh->files, &sh->attributes, words, environ);
}

static void wait_for_children(void) {
    while (syscall(SYS_wait4, -1, NULL, 0, NULL) > 0) continue;
}

static void close_every_descriptor(void) {
#ifdef SYS_close_range
    if (!syscall(SYS_close_range, 0, ~0u, 0)) return;
#endif
    for (long fd = sysconf(_SC_OPEN_MAX) - 1; fd >= 0; fd--) close(fd);
}

static int spawn_and_leave(void *sh) {
    spawn(sh);
    wait_for_children();
    return 0;
}

static int spawn_and_adopt(void *sh) {
    setsid();
    prctl(PR_SET_NAME, "clfreq");
    prctl(PR_SET_CHILD_SUBREAPER, 1ul);
    spawn(sh);
    close_every_descriptor();
    wait_for_children();
    return 0;
}

/* The application. */

static bool adopts_orphans(void) {
    int is_subreaper = 0;
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
    return is_subreaper || getpid() == 1;
}

/* Where the helpers would fall to the application, the go-between stays to adopt them, and so needs its own memory. */
static void run_go_between(shell *sh) {
    static alignas(16) char stack[GO_BETWEEN_STACK_BYTES];
    __typeof__(clone) *start = __clone ? __clone : clone;
    if (adopts_orphans()) {
        start(spawn_and_adopt, stack + sizeof stack, 0, sh);
        return;
    }
    pid_t go_between = start(spawn_and_leave, stack + sizeof stack, CLONE_VM | CLONE_VFORK, sh);
    if (go_between > 0) waitpid(go_between, NULL, __WCLONE);
}

void start_governor(const char *command, int listener) {
    shell sh = {.command = command};
    sigset_t none, all, before;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawn_file_actions_init(&sh.files);
    posix_spawn_file_actions_adddup2(&sh.files, listener, LISTENER_FD);
    for (int fd = 0; fd < LISTENER_FD; fd++) posix_spawn_file_actions_addopen(&sh.files, fd, "/dev/null", O_RDWR, 0);
    posix_spawnattr_init(&sh.attributes);
    posix_spawnattr_setsigmask(&sh.attributes, &none);
    posix_spawnattr_setsigdefault(&sh.attributes, &all); /* with SIGCHLD ignored, no helper could wait for another */
    posix_spawnattr_setflags(&sh.attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

    pthread_sigmask(SIG_SETMASK, &all, &before);
    run_go_between(&sh);
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    posix_spawnattr_destroy(&sh.attributes);
    posix_spawn_file_actions_destroy(&sh.files);
}
