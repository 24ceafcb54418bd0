/* The launches that went unwatched on a queue since its last watched one, counted by slot. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "wire.h"

enum { BAG_HINTS = 1024 };

typedef struct {
    unsigned slot, count;
} bag_entry;

typedef struct {
    unsigned size;
    bag_entry entries[MAX_BAG];
    uint8_t hints[BAG_HINTS]; /* by a slot's low bits: where it was last put, which spares a search */
} bag;
_Static_assert(MAX_BAG <= UINT8_MAX, "a hint must hold any place");

/* The bag's size, for a slot that is not in it. */
static inline unsigned bag_place(const bag *b, unsigned slot) {
    unsigned place = b->hints[slot % BAG_HINTS];
    if (place < b->size && b->entries[place].slot == slot) return place;
    for (place = 0; place < b->size && b->entries[place].slot != slot; place++) continue;
    return place;
}

/* False if it has no room for another slot. */
static inline bool bag_add(bag *b, unsigned slot, unsigned count) {
    unsigned place = bag_place(b, slot);
    if (place == MAX_BAG) return false;
    if (place == b->size) b->entries[b->size++] = (bag_entry){slot, 0};
    b->entries[place].count += count;
    b->hints[slot % BAG_HINTS] = place;
    return true;
}

static inline void bag_remove_one(bag *b, unsigned slot) {
    unsigned place = bag_place(b, slot);
    if (place < b->size && !--b->entries[place].count) b->entries[place] = b->entries[--b->size];
}
