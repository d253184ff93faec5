/* AVX-512 with VNNI: Xeons from Cascade Lake on, and AMD from Zen 4 on. */
#define ISA lb_isa_avx512
#define ISA_NAME "avx512"
#define HAS_VNNI 1

#include "isa/x86_512.h"
