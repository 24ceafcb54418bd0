/* Nanoseconds of the monotonic clock, which the governor reads too. */
#pragma once
#include <stdint.h>
#include <time.h>

#define SECOND_NS INT64_C(1000000000)
#define NEVER INT64_MAX

static inline int64_t read_clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND_NS + time.tv_nsec;
}

static inline int64_t now_ns(void) { return read_clock_ns(CLOCK_MONOTONIC); }

/* Cheap enough for every launch, but it moves only at the kernel's tick. */
static inline int64_t coarse_now_ns(void) { return read_clock_ns(CLOCK_MONOTONIC_COARSE); }

static inline struct timespec as_timespec(int64_t ns) { return (struct timespec){ns / SECOND_NS, ns % SECOND_NS}; }

static inline void sleep_ns(int64_t ns) {
    struct timespec time = as_timespec(ns);
    nanosleep(&time, NULL);
}

static inline void sleep_until_ns(int64_t moment_ns) {
    struct timespec moment = as_timespec(moment_ns);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &moment, NULL);
}

static inline int64_t min_ns(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_ns(int64_t a, int64_t b) { return a > b ? a : b; }
