/* The few of NVML's constants and layouts that the fast path and the simulation share. */
#pragma once

enum {
    NVML_SUCCESS = 0,
    NVML_UNINITIALIZED = 1,
    NVML_INVALID_ARGUMENT = 2,
    NVML_NOT_SUPPORTED = 3,
    NVML_NO_PERMISSION = 4,
    NVML_NOT_FOUND = 6,
    NVML_INSUFFICIENT_SIZE = 7,
    NVML_DRIVER_NOT_LOADED = 9,
    NVML_LIBRARY_NOT_FOUND = 12,
    NVML_FUNCTION_NOT_FOUND = 13,
    NVML_GPU_IS_LOST = 15,
};
enum { NVML_CLOCK_GRAPHICS = 0, NVML_CLOCK_MEMORY = 2 };
enum { NVML_ARCHITECTURE_PASCAL = 4 };
enum { NVML_RESTRICTED_APPLICATION_CLOCKS = 0 };
enum { NVML_FIELD_POWER_INSTANT = 186, NVML_VALUE_UNSIGNED_INT = 1 };

typedef struct {
    unsigned id, scope;
    long long timestamp, latency_us;
    int type, status;
    union {
        unsigned as_unsigned;
        unsigned long long as_long;
    } value;
} nvml_field;
