/* The user's settings. The governor reads the values, and says what is wrong with them. The shim passes them on, and
 * needs only a few facts at once. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *json; /* the values, as a list */
    uint64_t hash;
    bool is_off, observes, gated, strict;
} settings;

/* NULL until settings_use has succeeded. Never freed, since another thread may still be using an earlier one. */
extern _Atomic(const settings *) current_settings;

/* A policy does, and so does observe mode by itself. Either may be NULL. */
bool settings_ask_for_clfreq(const char *policy, const char *mode);

/* These three values, and the rest from the environment. False without memory. One thread at a time. */
bool settings_use(const char *policy, const char *slowdown, const char *mode);
