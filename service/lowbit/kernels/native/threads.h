/* Runs independent tasks, on whatever threads the caller has. */
#pragma once

#include <stddef.h>

typedef void (*lb_task)(void *argument, size_t index);

typedef struct {
    void (*run)(void *pool, lb_task, size_t count, void *argument);
    void *pool;
} lb_threads;

/* The process's helper threads, when it is using any. */
lb_threads lb_helpers_or(lb_threads otherwise);

static inline size_t lb_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t lb_ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
