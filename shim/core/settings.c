#include "settings.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "hash.h"
#include "link.h"

enum { VALUE_BYTES = 24 };

typedef struct known_settings {
    settings settings;
    struct known_settings *next;
} known_settings;

_Atomic(const settings *) current_settings;
static known_settings *known;

/* In any case, and with any space around it. */
static bool is_word(const char *value, const char *word) {
    if (!value) return false;
    while (isspace((unsigned char)*value)) value++;
    if (strncasecmp(value, word, strlen(word))) return false;
    const char *rest = value + strlen(word);
    return !rest[strspn(rest, " \t\r\n")];
}

bool settings_ask_for_clfreq(const char *policy, const char *mode) {
    return (policy && *policy) || is_word(mode, "observe");
}

/* With a zero after it. */
static text as_json(const char *const *values) {
    text json = {0};
    for (int i = 0; i < SETTING_COUNT; i++) {
        char value[VALUE_BYTES];
        snprintf(value, sizeof value, "%s", values[i] ? values[i] : "");
        text_add_string(&json, i ? "," : "[");
        text_quote(&json, value);
    }
    text_add(&json, "]", sizeof "]");
    return json;
}

static const settings *find(const char *json) {
    for (known_settings *entry = known; entry; entry = entry->next)
        if (!strcmp(entry->settings.json, json)) return &entry->settings;
    return NULL;
}

static const settings *add(const text *json, const char *const *values) {
    known_settings *entry = malloc(sizeof *entry + json->length);
    if (!entry) return NULL;
    const char *strict = values[SETTING_STRICT];
    bool observes = is_word(values[SETTING_MODE], "observe");
    entry->settings = (settings){
        .json = memcpy(entry + 1, json->bytes, json->length),
        .hash = hash_bytes(0, json->bytes, json->length),
        .is_off = is_word(values[SETTING_MODE], "off"),
        .observes = observes,
        .gated = is_word(values[SETTING_SWITCH], "launch") && !observes,
        .strict = is_word(strict, "1") || is_word(strict, "true") || is_word(strict, "yes"),
    };
    entry->next = known;
    known = entry;
    return &entry->settings;
}

bool settings_use(const char *policy, const char *slowdown, const char *mode) {
    const char *values[SETTING_COUNT];
    for (int i = 0; i < SETTING_COUNT; i++) values[i] = getenv(SETTING_VARIABLES[i]);
    values[SETTING_POLICY] = policy;
    values[SETTING_MAX_SLOWDOWN] = slowdown;
    values[SETTING_MODE] = mode;

    text json = as_json(values);
    const settings *chosen = NULL;
    if (!json.broken) {
        chosen = find(json.bytes);
        if (!chosen) chosen = add(&json, values);
    }
    free(json.bytes);
    if (!chosen) return false;
    current_settings = chosen;
    link_set_strict(chosen->strict);
    return true;
}
