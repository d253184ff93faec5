/* Stands in for the compiler's header, so that isa/avx512.c runs on SIMDe's portable intrinsics. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

/* What SIMDe lacks. */
#define _MM_FROUND_NO_EXC 8
