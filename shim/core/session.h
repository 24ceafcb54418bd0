/* The shim is on if the environment asks for it at the first intercepted call, or once clfreq.install() does. */
#pragma once
#include <stdbool.h>

typedef enum { TAP_READY, TAP_TOO_LATE, TAP_FORBIDDEN } tap_attachment;

/* What the session tells each tap. */
typedef struct session_tap {
    const char *api; /* its name in CLFREQ_APIS */
    /* Calls have gone unseen, so a handle may now mean another object. A new governor also knows no device or program.
     */
    void (*forget)(bool is_new_governor);
    void (*after_fork)(void); /* in the child */
    /* For clfreq.install(), if the tap needs no help to get in. */
    tap_attachment (*attach)(void);

    /* The session's own. */
    _Atomic enum { TAP_UNDECIDED, TAP_WANTED, TAP_UNWANTED } choice;
    struct session_tap *next;
} session_tap;

void session_add_tap(session_tap *); /* from a constructor */

/* By CLFREQ_APIS. */
void session_choose(session_tap *);
static inline bool tap_is_wanted(session_tap *tap) {
    if (tap->choice == TAP_UNDECIDED) session_choose(tap);
    return tap->choice == TAP_WANTED;
}

typedef enum { SESSION_UNDECIDED, SESSION_WANTED, SESSION_ON, SESSION_OFF } session_stage;
extern _Atomic session_stage session_state;

static inline bool session_is_on(void) { return session_state == SESSION_ON; }

/* As session_is_on, but it first decides, and connects if that is wanted. */
bool session_connect(void);
static inline bool session_turns_on(void) {
    session_stage stage = session_state;
    return stage == SESSION_ON || (stage != SESSION_OFF && session_connect());
}

/* For clfreq/taps/shim.py. Configuring is false for a failure under CLFREQ_STRICT=1. */
bool session_configure(const char *job, const char *command, const char *policy, const char *slowdown,
                       const char *mode);
tap_attachment session_attach(const char *api);         /* see session_tap */
void session_arm(const char *job, const char *command); /* for when the first intercepted call turns the shim on */
void session_pause(void);
void session_end(bool for_good);

/* After reporting every watched launch that is over. True if the governor has been given up for its silence. */
bool session_ask(const char *op);
