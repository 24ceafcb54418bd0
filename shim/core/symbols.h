/* The symbols of libraries that are loaded. Redirecting them is how clfreq.install() gets between a program and its
 * driver, at a few nanoseconds a call, after it is too late for LD_PRELOAD. */
#pragma once
#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))

typedef void *(*redirection)(const char *name); /* the new address, or NULL to leave it */

bool is_ours(void *function);

/* What dlsym would find in this one library, for when dlsym itself is sought. */
void *find_export(void *opened_library, const char *name);

/* These return how many were changed. */
int redirect_imports(const char *library, redirection);
int redirect_exports(void *opened_library, redirection); /* for all that is bound or looked up from now on */

void redirect_all_imports(void *opened_library_to_spare, redirection);
