#include "say.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

static _Atomic bool is_mute;

void say_nothing_more(void) { is_mute = true; }

/* A process that began without standard error may have a file of its own as descriptor 2. */
__attribute__((constructor)) static void mute_without_standard_error(void) {
    int saved_errno = errno;
    if (fcntl(STDERR_FILENO, F_GETFD) < 0) say_nothing_more();
    errno = saved_errno;
}

void say(const char *line) {
    if (is_mute) return;
    char whole[2048];
    int length = snprintf(whole, sizeof whole, "clfreq: %.2000s\n", line);
    while (write(STDERR_FILENO, whole, length) < 0 && errno == EINTR) continue;
}
