/* AVX-512 without VNNI: Skylake Xeons. */
#define ISA lb_isa_avx512bw
#define ISA_NAME "avx512bw"
#define HAS_VNNI 0

#include "isa/x86_512.h"
