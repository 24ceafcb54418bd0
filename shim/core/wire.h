/* Generated from clfreq/wire/shim.py, which explains these. After a change there: python -m clfreq.wire.header */
/* clang-format off */
#pragma once

#define PROTOCOL_VERSION 3
#define ALWAYS_WATCHED_NS 4000000
#define WATCH_EVERY_NS 10000000
#define LEAST_COST_NS 20000
#define MAX_BAG 255
#define POLL_NS 487000
#define SLOWEST_POLL_NS 4000000
#define ANNOUNCED_NS 20000000
#define BATCH_NS 25000000
#define MAX_SLOTS 65536
#define MAX_SOURCE_BYTES 16777216

#define OP_CONFIGURE "configure"
#define OP_DEVICE "device"
#define OP_BUILD "build"
#define OP_COMPILE "compile"
#define OP_LINK "link"
#define OP_BINARY "binary"
#define OP_SAVED "saved"
#define OP_SLOT "slot"
#define OP_START "start"
#define OP_END "end"
#define OP_ANALYSED "analysed"
#define OP_SYNC "sync"
#define OP_PAUSE "pause"
#define OP_LEAVE "leave"

#define ANSWER_GO "go"
#define ANSWER_SAY "say"
#define ANSWER_WAIT "wait"
#define ANSWER_FAIL "fail"
#define ANSWER_OFF "off"

enum {
    SETTING_POLICY,
    SETTING_MAX_SLOWDOWN,
    SETTING_MODE,
    SETTING_SWITCH,
    SETTING_CLOCKS,
    SETTING_HOST_WATTS,
    SETTING_STRICT,
    SETTING_LIMIT_ON,
    SETTING_APIS,
    SETTING_COUNT
};
static const char *const SETTING_VARIABLES[] = {
    "CLFREQ_POLICY",
    "CLFREQ_MAX_SLOWDOWN",
    "CLFREQ_MODE",
    "CLFREQ_SWITCH",
    "CLFREQ_CLOCKS",
    "CLFREQ_HOST_WATTS",
    "CLFREQ_STRICT",
    "CLFREQ_LIMIT_ON",
    "CLFREQ_APIS",
};

#define LEAST_LIMITS(X) \
    X(RLIMIT_NPROC, 64, "the limit on processes (ulimit -u) is below 64") \
    X(RLIMIT_NOFILE, 256, "the limit on open files (ulimit -n) is below 256") \
    X(RLIMIT_FSIZE, 524288, "the limit on a file's size (ulimit -f) is below 512 KB")
