/* Objects are never given back to the heap, so a stale handle is either recognised or names a newer object. */
#include "driver.h"

static object *all[KINDS], *freed[KINDS];

void *new_object(kind kind, size_t bytes, CUcontext context) {
    object *made = freed[kind];
    if (made) {
        freed[kind] = made->next_free;
        memset(made + 1, 0, bytes - sizeof *made);
    } else {
        made = zeroed(bytes);
        made->next = all[kind];
        all[kind] = made;
    }
    made->kind = kind, made->is_live = true, made->context = context;
    return made;
}

void free_object(void *handle) {
    object *old = handle;
    old->is_live = false;
    old->next_free = freed[old->kind];
    freed[old->kind] = old;
}

CUresult check_handle(const void *handle, kind kind) {
    static const char *const NAMES[KINDS] = {"context",    "stream",           "event",     "module",
                                             "function",   "library",          "kernel",    "graph",
                                             "graph node", "executable graph", "allocation"};
    const object *found = handle;
    if (!found || found->kind != kind) return CUDA_ERROR_INVALID_HANDLE;
    if (found->is_live) return CUDA_SUCCESS;
    char what[64];
    snprintf(what, sizeof what, "a destroyed %s was used", NAMES[kind]);
    misuse(what);
}

void *next_object(kind kind, const void *previous) {
    object *next = previous ? ((const object *)previous)->next : all[kind];
    while (next && !next->is_live) next = next->next;
    return next;
}
