# Builds host.c with our operators under AddressSanitizer and UBSan.
#   ISA    if set, the only instruction set to build
#   SIMDE  if set, the folder of SIMDe's headers, on which that instruction set is then emulated
cmake_minimum_required(VERSION 3.18)
project(lowbit_test_host C)

add_subdirectory(../../service/lowbit/kernels kernels EXCLUDE_FROM_ALL)
get_target_property(kernels lowbit_arithmetic SOURCE_DIR)
get_target_property(operators lowbit_kernels SOURCES)
add_executable(host host.c ${operators})
target_link_libraries(host PRIVATE lowbit_arithmetic)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
# Tracking scopes would keep each inlined vector in memory, and take minutes to compile.
target_compile_options(lowbit_arithmetic PUBLIC ${sanitizers} -fno-sanitize-address-use-after-scope -O1 -g1)
target_link_options(host PRIVATE ${sanitizers})

if(ISA)
  get_target_property(sources lowbit_arithmetic SOURCES)
  list(FILTER sources EXCLUDE REGEX "native/isa/")
  set_target_properties(lowbit_arithmetic PROPERTIES SOURCES "${sources};native/isa/${ISA}.c")
  target_compile_definitions(host PRIVATE ONLY_ISA=lb_isa_${ISA})
endif()

if(SIMDE)
  set_source_files_properties(${kernels}/native/isa/${ISA}.c TARGET_DIRECTORY lowbit_arithmetic PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-Wno-psabi;-isystem;${SIMDE};-include;${CMAKE_CURRENT_SOURCE_DIR}/emulated.h")
endif()
