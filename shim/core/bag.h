/* The launches that went unwatched on a queue since its last watched one, counted by slot. */
#pragma once
#include <stdbool.h>

#include "wire.h"

typedef struct {
    unsigned slot, count;
} bag_entry;

typedef struct {
    unsigned size;
    bag_entry entries[MAX_BAG];
} bag;

/* False if it has no room for another slot. */
static inline bool bag_add(bag *b, unsigned slot, unsigned count) {
    unsigned place = 0;
    while (place < b->size && b->entries[place].slot != slot) place++;
    if (place == MAX_BAG) return false;
    if (place == b->size) b->entries[b->size++] = (bag_entry){slot, 0};
    b->entries[place].count += count;
    return true;
}

static inline void bag_remove_one(bag *b, unsigned slot) {
    for (bag_entry *entry = b->entries; entry < b->entries + b->size; entry++) {
        if (entry->slot != slot) continue;
        if (!--entry->count) *entry = b->entries[--b->size];
        return;
    }
}
