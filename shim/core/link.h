/* The connection to the governor. clfreq/wire/shim.py declares the messages: lines of JSON, some followed by raw bytes.
 * Lines of text come back. The application's threads only append to a buffer, and the watcher's does all the waiting.
 */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "text.h"
#include "wire.h"

typedef enum { BATCHED, URGENT } urgency;

extern _Atomic uint64_t *launch_counts; /* by slot, in memory that the governor can read after this process has died */
extern _Atomic bool link_is_up;
extern _Atomic bool link_is_behind;    /* the governor has left a socketful unread */
extern _Atomic bool link_has_failed;   /* under CLFREQ_STRICT=1 */
extern _Atomic bool link_is_impatient; /* ends every wait for the governor; a signal handler may set it */

bool link_open(const char *job, const char *start_command);
void link_set_strict(bool);
void link_close(void);                /* after sending what is unsent */
void link_go_down(const char *cause); /* with no cause, it is meant, and nothing is said */
bool link_has_timed_out(void);
void link_after_fork(void);

/* Add each field with a comma before it. Sending closes the message and frees it. */
text link_message(const char *op);
void link_send(text *message, urgency);
void link_send_with_bytes(text *message, const void *bytes, size_t length); /* urgently */
bool link_has_room(size_t length); /* for bytes that the governor can do without */
void link_flush(void);             /* from the calling thread, as much as the socket takes without waiting */

unsigned link_ticket(void);
void link_ask(const char *op); /* waits for the answer, or until the link is down */

/* The watcher's wait, in which it sends and receives. It ends by `until_ns`, which may be NEVER, or at link_wake(). */
void link_pump(int64_t until_ns, bool awaits_answer, void (*on_go)(unsigned ticket));
void link_wake(void);
bool link_can_wait(int64_t until_ns); /* without a pump */
