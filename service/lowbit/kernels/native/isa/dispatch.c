/* Chooses an instruction set at run time. This file is built without any ISA flags. */
#include <pthread.h>
#include <stdlib.h>

#include "isa/isa.h"

extern const lb_isa lb_isa_portable;

#if defined(__x86_64__)
#include <cpuid.h>
extern const lb_isa lb_isa_avx2, lb_isa_avxvnni, lb_isa_avx512bw, lb_isa_avx512;

static size_t probe(const lb_isa **found) {
    size_t count = 0;
    unsigned a, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C))) return 0;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        if (__builtin_cpu_supports("avx512vnni")) found[count++] = &lb_isa_avx512;
        found[count++] = &lb_isa_avx512bw;
    }
#ifdef LB_HAS_AVXVNNI
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI)) found[count++] = &lb_isa_avxvnni;
#endif
    found[count++] = &lb_isa_avx2;
    return count;
}
#elif defined(__aarch64__)
extern const lb_isa lb_isa_neon;

#if defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__APPLE__)
static bool has_dot_product(void) { return true; }
#else
static bool has_dot_product(void) { return false; }
#endif

static size_t probe(const lb_isa **found) {
    found[0] = &lb_isa_neon;
    return has_dot_product();
}
#else
static size_t probe(const lb_isa **found) { return (void)found, 0; }
#endif

static const lb_isa *supported[8]; /* best first */
static size_t supported_count;
static const lb_isa *active;

static void choose(void) {
    supported_count = probe(supported);
    supported[supported_count++] = &lb_isa_portable;
    const char *wanted = getenv("LOWBIT_ISA");
    for (size_t index = 0; index < supported_count && !active; index++)
        if (!wanted || !*wanted || !strcmp(wanted, supported[index]->name)) active = supported[index];
}

const lb_isa *lb_active_isa(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return active;
}

LB_EXPORT const char *lowbit_active_isa(void) { return lb_active_isa() ? active->name : NULL; }

LB_EXPORT const char *lowbit_supported_isa(size_t index) {
    lb_active_isa();
    return index < supported_count ? supported[index]->name : NULL;
}
