/* The part of the shim that knows no GPU API. A tap, which is a folder beside this one, intercepts an API's calls and
 * includes this file alone. docs/shim.md describes both.
 *
 * Each file calls only those below it:
 *
 *   session    whether the shim is on; connects, pauses and leaves
 *   launches   the hot path: gives each launch its slot, and some a watch
 *   queues     which of a queue's launches are watched, and the bag of those that are not
 *   watcher    the thread that follows watched launches, at the moments that `grid` names
 *   slots      launches that are alike, and what they cost; `arguments` says which arguments are alike
 *   settings   the user's variables
 *   link       the connection to the governor, which `connect` finds or has `start` start; its words are in `wire`
 *   bag, text, say, descriptors, records, symbols, inside, hash, clock, sanitizer
 *
 * The core reaches a tap through three things that the tap hands it: a `session_tap`, a launch's `describe`, and a
 * watch's `watch_calls`. */
#pragma once

#include "clock.h"
#include "inside.h"
#include "launches.h"
#include "link.h"
#include "records.h"
#include "say.h"
#include "session.h"
#include "symbols.h"
