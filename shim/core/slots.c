#include "slots.h"

#include <inttypes.h>

#include "clock.h"
#include "hash.h"
#include "link.h"

enum { MAX_SLOTS_OF_A_KERNEL = 512, TABLE_SIZE = 4 * MAX_SLOTS };
enum { MAX_SLOTS_OF_A_KERNEL_WHILE_BEHIND = 16 }; /* each new slot is more work for a governor that is behind */

_Atomic uint32_t slot_costs_ns[MAX_SLOTS];

/* A launch's key gives its slot plus one. A kernel's key gives how many slots it has. A key that is absent gives zero.
 */
static struct {
    uint64_t key;
    uint32_t value;
} table[TABLE_SIZE];
static unsigned slot_count;

static size_t place_of(uint64_t key) {
    size_t place = key / 2 % TABLE_SIZE;
    while (table[place].key && table[place].key != (key | 1)) place = (place + 1) % TABLE_SIZE;
    return place;
}

static uint32_t get(uint64_t key) { return table[place_of(key)].value; }

static void put(uint64_t key, uint32_t value) {
    size_t place = place_of(key);
    table[place].key = key | 1; /* zero marks a free place */
    table[place].value = value;
}

static void print_sizes(text *message, const char *field, const size_t *sizes, unsigned dimensions) {
    text_print(message, ",\"%s\":[", field);
    for (unsigned i = 0; sizes && i < dimensions; i++) text_print(message, "%s%zu", i ? "," : "", sizes[i]);
    text_add_string(message, "]");
}

void slot_describe(text *message, const char *api, uint64_t program, const char *name, const arguments *all) {
    text_print(message, ",\"api\":\"%s\",\"program\":%" PRIu64 ",\"name\":", api, program);
    text_quote(message, name);
    if (!all) return;
    text_add_string(message, ",\"arguments\":");
    arguments_print(all, message);
}

static void declare(unsigned slot, const launch_shape *shape, uint64_t device, const settings *chosen) {
    text message = link_message(OP_SLOT);
    text_print(&message, ",\"id\":%u,\"device\":%" PRIu64, slot, device);
    shape->describe(shape, &message);
    text_add_string(&message, ",\"settings\":");
    text_add_string(&message, chosen->json);
    print_sizes(&message, "global_size", shape->global_size, shape->dimensions);
    print_sizes(&message, "local_size", shape->local_size, shape->dimensions);
    link_send(&message, URGENT);
    link_flush(); /* an exec or an _exit would not wait for the watcher, and a count is nothing without its slot */
}

int slots_find(const launch_shape *shape, uint64_t device, const settings *chosen, bool *is_new) {
    uint64_t kernel_key = mix(mix(shape->kernel, device), chosen->hash);
    uint64_t key = mix(kernel_key, shape->arguments_hash);
    for (unsigned i = 0; i < shape->dimensions; i++) key = mix(key, magnitude(shape->global_size[i]));
    uint32_t found = get(key);
    if (found) return found - 1;

    /* A kernel whose arguments never repeat ends up in one last slot. Half of all slots are kept for those. */
    uint32_t slots_of_kernel = get(kernel_key);
    uint32_t most = link_is_behind ? MAX_SLOTS_OF_A_KERNEL_WHILE_BEHIND : MAX_SLOTS_OF_A_KERNEL;
    if (slots_of_kernel >= most || slot_count >= MAX_SLOTS / 2) {
        key = mix(kernel_key, UINT64_MAX);
        found = get(key);
        if (found) return found - 1;
    }
    if (slot_count == MAX_SLOTS) return NO_SLOT;

    unsigned slot = slot_count++;
    put(kernel_key, slots_of_kernel + 1);
    put(key, slot + 1);
    declare(slot, shape, device, chosen);
    *is_new = true;
    return slot;
}

void slots_forget(void) {
    if (slot_count) memset(table, 0, sizeof table); /* otherwise its pages stay untouched */
    while (slot_count) slot_costs_ns[--slot_count] = 0;
}

/* The estimate rises at once and falls slowly, so that a long launch is seldom missed. */
void slot_note_duration(unsigned slot, int64_t took_ns) {
    int64_t cost_ns = max_ns(took_ns, (3 * slot_cost_ns(slot) + took_ns) / 4);
    slot_costs_ns[slot] = min_ns(max_ns(cost_ns, 1), UINT32_MAX);
}
