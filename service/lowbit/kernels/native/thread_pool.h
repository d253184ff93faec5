/* Runs independent tasks, on whatever threads the caller has. */
#pragma once

#include "scalar.h"

typedef void (*lb_task)(void *argument, size_t index);

typedef struct {
    void (*run)(void *pool, lb_task, size_t count, void *argument);
    void *pool;
} lb_threads;

/* Runs the tasks in order on the caller's thread. */
extern const lb_threads lb_one_thread;

/* The process's own thread pool while it is switched on, and else `otherwise`. */
lb_threads lb_pool_or(lb_threads otherwise);
