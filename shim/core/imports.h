/* Redirects what an already loaded library imports. This is how clfreq.install() gets between a Python extension and
 * its driver, at a few nanoseconds a call, after it is too late for LD_PRELOAD. */
#pragma once

/* `replacement` gives the new address for a name, or NULL. Returns how many were changed. */
int redirect_imports(const char *library, void *(*replacement)(const char *name));
