cmake_minimum_required(VERSION 3.18)
project(lowbit_kernels C)

option(LOWBIT_WERROR "Treat warnings as errors" OFF)

find_package(Threads REQUIRED)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The arithmetic, which knows nothing of ONNX Runtime.
add_library(lowbit_arithmetic OBJECT
  native/formats.c native/gemm/convolution.c native/gemm/gemm.c native/isa/dispatch.c
  native/isa/portable.c native/thread_pool.c)
target_include_directories(lowbit_arithmetic PUBLIC native)
target_link_libraries(lowbit_arithmetic PUBLIC Threads::Threads m)
# No contraction: a row's bits must not depend on how the compiler treated one copy of a tile.
target_compile_options(lowbit_arithmetic PUBLIC
  -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-strict-aliasing
  -Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${LOWBIT_WERROR}>:-Werror>)

function(add_isa name)
  target_sources(lowbit_arithmetic PRIVATE native/isa/${name}.c)
  set_source_files_properties(native/isa/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 ${avx2})
  add_isa(avx512bw ${avx512})
  add_isa(avx512 ${avx512} -mavx512vnni)
  include(CheckCCompilerFlag)
  check_c_compiler_flag(-mavxvnni HAS_AVXVNNI) # GCC 11 and Clang 12
  if(HAS_AVXVNNI)
    add_isa(avxvnni ${avx2} -mavxvnni)
    set_source_files_properties(native/isa/dispatch.c PROPERTIES COMPILE_DEFINITIONS LB_HAS_AVXVNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_isa(neon -march=armv8.2-a+dotprod)
endif()

file(GLOB operators CONFIGURE_DEPENDS native/ort/*.c native/ops/*.c)
add_library(lowbit_kernels MODULE ${operators})
target_link_libraries(lowbit_kernels PRIVATE lowbit_arithmetic)
set_target_properties(lowbit_kernels PROPERTIES SUFFIX ".so")
install(TARGETS lowbit_kernels LIBRARY DESTINATION lowbit/kernels)
