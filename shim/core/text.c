#include "text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void text_add(text *t, const void *bytes, size_t length) {
    if (!t->broken && t->length + length > t->room) {
        t->room = (t->length + length) * 3 / 2 + 256;
        char *grown = realloc(t->bytes, t->room);
        if (grown) t->bytes = grown;
        t->broken = !grown;
    }
    if (t->broken || !length) return;
    memcpy(t->bytes + t->length, bytes, length);
    t->length += length;
}

void text_add_string(text *t, const char *string) { text_add(t, string, strlen(string)); }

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
    text_add_string(t, "\"");
    for (const unsigned char *c = (const unsigned char *)(string ? string : ""); *c; c++) {
        bool needs_escape = *c < ' ' || *c > '~' || *c == '"' || *c == '\\';
        if (needs_escape)
            text_print(t, "\\u%04x", *c);
        else
            text_add(t, c, 1);
    }
    text_add_string(t, "\"");
}
