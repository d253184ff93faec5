cmake_minimum_required(VERSION 3.18)
project(lowbit_native_check C)

add_subdirectory(../../service/lowbit/kernels kernels EXCLUDE_FROM_ALL)
add_executable(check check.c)
target_link_libraries(check PRIVATE lowbit_arithmetic)
