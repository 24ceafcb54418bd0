#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "shim.h"

void text_add(text *t, const void *bytes, size_t length) {
    if (!t->broken && t->length + length > t->room) {
        char *grown = realloc(t->bytes, t->room = (t->length + length) * 3 / 2 + 256);
        if (grown) t->bytes = grown;
        t->broken = !grown;
    }
    if (t->broken || !length) return;
    memcpy(t->bytes + t->length, bytes, length);
    t->length += length;
}

void text_print(text *t, const char *format, ...) {
    char piece[256];
    va_list values;
    va_start(values, format);
    size_t length = vsnprintf(piece, sizeof piece, format, values);
    va_end(values);
    t->broken |= length >= sizeof piece;
    text_add(t, piece, length);
}

void text_quote(text *t, const char *string) {
    text_add(t, "\"", 1);
    for (const unsigned char *c = (const unsigned char *)(string ? string : ""); *c; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            text_print(t, "\\u%04x", *c);
        else
            text_add(t, c, 1);
    text_add(t, "\"", 1);
}

uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t length) {
    const char *at = bytes;
    uint64_t word = 0;
    for (hash = mix(hash, length); length >= 8; at += 8, length -= 8) {
        memcpy(&word, at, 8);
        hash = mix(hash, word);
    }
    if (length) memcpy(&word, at, length);
    return mix(hash, word);
}

/* A process that began without standard error may have a file of its own as descriptor 2. */
static _Atomic bool is_mute;
void mute(void) { is_mute = true; }
__attribute__((constructor)) static void mute_without_standard_error(void) {
    int saved_errno = errno;
    if (fcntl(STDERR_FILENO, F_GETFD) < 0) mute();
    errno = saved_errno;
}

void say(const char *line) {
    char whole[2048];
    if (is_mute) return;
    int length = snprintf(whole, sizeof whole, "clfreq: %.2000s\n", line);
    while (write(STDERR_FILENO, whole, length) < 0 && errno == EINTR) continue;
}
