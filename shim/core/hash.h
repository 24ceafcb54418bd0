/* Remembered binaries are stored under these hashes, so they must stay as they are. */
#pragma once
#include <stdint.h>
#include <string.h>

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
    return hash ^ hash >> 29;
}

static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t length) {
    const char *at = bytes;
    uint64_t word = 0;
    for (hash = mix(hash, length); length >= 8; at += 8, length -= 8) {
        memcpy(&word, at, 8);
        hash = mix(hash, word);
    }
    if (length) memcpy(&word, at, length);
    return mix(hash, word);
}
