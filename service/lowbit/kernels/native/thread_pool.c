/* A pool of helper threads, which a process switches on for one run at a time, while the machine has CPUs to
 * spare.
 *
 * ONNX Runtime fixes a session's threads when it loads. These can change between runs, and work only inside
 * our operators, whose results do not depend on them. The caller does whatever no helper claims, so a helper
 * that is asleep or could not start costs only speed. */
#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum {
    MOST_HELPERS = 7,
    STACK_BYTES = 1 << 20,
    IDLE_TURNS = 1000, /* a few hundred microseconds, which bridges the operators that are not ours */
};

static struct {
    lb_task task;
    void *argument;
    size_t count;
    atomic_size_t unclaimed, unfinished;
} job;

static atomic_size_t wanted, asleep;
static size_t started;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_came = PTHREAD_COND_INITIALIZER;

/* The job is read only after a claim, which keeps it from being replaced. */
static bool run_one_task(void) {
    size_t unclaimed = job.unclaimed;
    while (unclaimed && !atomic_compare_exchange_weak(&job.unclaimed, &unclaimed, unclaimed - 1)) continue;
    if (!unclaimed) return false;
    job.task(job.argument, job.count - unclaimed);
    job.unfinished--;
    return true;
}

static void *help(void *index) {
    for (;;) {
        for (int turn = 0; turn < IDLE_TURNS && (uintptr_t)index < wanted; turn++) {
            while (run_one_task()) turn = 0;
            sched_yield();
        }
        pthread_mutex_lock(&lock);
        asleep++;
        pthread_cond_wait(&work_came, &lock);
        asleep--;
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void wake_helpers(void) {
    for (; started < wanted; started++) {
        pthread_t thread;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        pthread_create(&thread, &attributes, help, (void *)(uintptr_t)started);
        pthread_attr_destroy(&attributes);
    }
    if (started - asleep < wanted) pthread_cond_broadcast(&work_came);
}

static void run(void *pool, lb_task task, size_t count, void *argument) {
    (void)pool;
    job.task = task;
    job.argument = argument;
    job.unfinished = job.count = count;
    job.unclaimed = count;
    if (count > 1) wake_helpers();
    while (run_one_task()) continue;
    while (job.unfinished) sched_yield();
}

static void run_in_order(void *pool, lb_task task, size_t count, void *argument) {
    (void)pool;
    for (size_t index = 0; index < count; index++) task(argument, index);
}

const lb_threads lb_one_thread = {run_in_order, NULL};

lb_threads lb_pool_or(lb_threads otherwise) { return wanted ? (lb_threads){run, NULL} : otherwise; }

/* While `count` is above 0, only one thread of the process may run operators. */
LB_EXPORT void lowbit_use_helpers(size_t count) { wanted = lb_min(count, MOST_HELPERS); }
