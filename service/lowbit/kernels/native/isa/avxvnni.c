/* AVX2 with 256-bit VNNI: Intel laptops and desktops from Alder Lake on. */
#define ISA lb_isa_avxvnni
#define ISA_NAME "avxvnni"
#define HAS_VNNI 1

#include "isa/x86_256.h"
