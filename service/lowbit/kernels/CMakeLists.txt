cmake_minimum_required(VERSION 3.18)
project(lowbit_kernels C)

option(LOWBIT_WERROR "Treat warnings as errors" OFF)

find_package(Threads REQUIRED)

add_library(lowbit_kernels MODULE
  native/binding.c native/dispatch.c native/isa_portable.c native/op_attention.c
  native/op_gather.c native/op_norm.c native/op_product.c native/op_round.c native/product.c native/register.c native/weights.c)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(lowbit_kernels PRIVATE native/isa_avx2.c)
  set_source_files_properties(native/isa_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

set_target_properties(lowbit_kernels PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden SUFFIX ".so")
# No contraction: a row's bits must not depend on how the compiler treated one copy of a tile.
target_compile_options(lowbit_kernels PRIVATE
  -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wshadow -Wconversion
  $<$<BOOL:${LOWBIT_WERROR}>:-Werror>)
target_link_libraries(lowbit_kernels PRIVATE Threads::Threads m)

install(TARGETS lowbit_kernels LIBRARY DESTINATION lowbit/kernels)
