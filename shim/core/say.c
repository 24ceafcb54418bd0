#include "say.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "descriptors.h"

static _Atomic bool is_mute;
static descriptor at_load, noted = {.number = -1};

void say_nothing_more(void) { is_mute = true; }
void say_note_standard_error(void) { noted = descriptor_note(STDERR_FILENO); }

__attribute__((constructor)) static void note_at_load(void) {
    int saved_errno = errno;
    at_load = descriptor_note(STDERR_FILENO);
    if (at_load.number < 0) say_nothing_more();
    errno = saved_errno;
}

/* A pipe that nobody reads, or a file at its size limit, must not kill the application. */
static void write_without_signals(const char *bytes, size_t length) {
    sigset_t fatal, before;
    ssize_t written;
    sigemptyset(&fatal);
    sigaddset(&fatal, SIGPIPE);
    sigaddset(&fatal, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &fatal, &before);
    while ((written = write(STDERR_FILENO, bytes, length)) < 0 && errno == EINTR) continue;
    if (written < 0 && (errno == EPIPE || errno == EFBIG)) sigtimedwait(&fatal, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void say(const char *line) {
    if (is_mute || !(descriptor_is_intact(&at_load) || descriptor_is_intact(&noted))) return;
    char whole[2048];
    write_without_signals(whole, snprintf(whole, sizeof whole, "clfreq: %.2000s\n", line));
}
