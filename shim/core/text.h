/* A growing buffer for messages. Once memory has run out it stays `broken`, and is never sent. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    char *bytes;
    size_t length, room;
    bool broken;
} text;

void text_add(text *, const void *bytes, size_t length);
void text_add_string(text *, const char *string);
void text_print(text *, const char *format, ...) __attribute__((format(printf, 2, 3))); /* up to 255 bytes */
void text_quote(text *, const char *string); /* as JSON, a byte to a character; NULL counts as empty */

static inline const char *json_bool(bool value) { return value ? "true" : "false"; }
