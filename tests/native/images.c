/* Announces images, each from a block of exactly its size, and prints what the governor would be sent.
 *   images WAY FILE...     WAY: memory, file, bounded (as a file is, but in such a block), wrapped, linked or behind */
#include "../../shim/cuda/images.c"

#include <stdio.h>
#include <stdlib.h>

static bool is_behind;

bool link_has_room(size_t length) { return !is_behind || !length; }

text link_message(const char *op) {
    text message = {0};
    text_print(&message, "{\"op\":\"%s\"", op);
    return message;
}

void link_send_with_bytes(text *message, const void *bytes, size_t length) {
    text_add_string(message, "}\n");
    text_add(message, bytes, length);
    fwrite(message->bytes, 1, message->length, stdout);
    free(message->bytes);
}

static span copy_of(const char *path) {
    span file = map_file(path);
    char *copy = malloc(file.length);
    if (file.length) memcpy(copy, file.start, file.length);
    return (span){copy, file.length};
}

int main(int count, char **words) {
    const char *way = words[1];
    is_behind = !strcmp(way, "behind");
    if (!strcmp(way, "linked")) {
        const void *parts[] = {copy_of(words[3]).start, NULL};
        return !image_announce(&(wrapper){0x466243B1, 2, copy_of(words[2]).start, parts});
    }
    for (int i = 2; i < count; i++) {
        span image = copy_of(words[i]);
        findings found = {0};
        if (!strcmp(way, "file")) {
            image_announce_file(words[i]);
        } else if (!strcmp(way, "bounded")) {
            examine(&found, image);
            announce(&found);
        } else if (!strcmp(way, "wrapped")) {
            image_announce(&(wrapper){0x466243B1, 1, image.start, (void *)"a file's name"});
        } else {
            image_announce(image.start);
        }
        free((void *)image.start);
    }
}
