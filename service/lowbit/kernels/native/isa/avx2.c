/* AVX2: Intel from Haswell on, and AMD Zen 1 to 3. */
#define ISA lb_isa_avx2
#define ISA_NAME "avx2"
#define HAS_VNNI 0

#include "isa/x86_256.h"
