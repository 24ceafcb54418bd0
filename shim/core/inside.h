/* Marks a thread whose calls to the driver are the shim's own, or have been seen already on another route.
 * A thread-local variable would make the library depend on the dynamic loader as well as on libc. */
#pragma once
#include <pthread.h>
#include <stdbool.h>

extern pthread_key_t inside_key;
extern _Atomic bool inside_has_key; /* made at first use: another library's constructor may call before the shim's */

static inline bool is_inside_shim(void) { return inside_has_key && pthread_getspecific(inside_key); }
void enter_shim(void);
static inline void leave_shim(void) { pthread_setspecific(inside_key, NULL); }
