# Builds the cpu backend. Where that cannot be done, the install goes on without it and leaves a
# note, which the server shows at start.
cmake_minimum_required(VERSION 3.20...3.31)
project(tercet LANGUAGES NONE)

set(package tercet_kernels/cpu)
set(src kernels/${package}/src)

macro(skip_extension reason)
  message(WARNING "Not building the cpu backend: ${reason}")
  file(WRITE ${CMAKE_BINARY_DIR}/not-built.txt "${reason}")
  install(FILES ${CMAKE_BINARY_DIR}/not-built.txt DESTINATION ${package})
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_extension("no working C++ compiler was found")
endif()
enable_language(CXX)
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  skip_extension("it needs GCC or Clang, on Linux or macOS")
endif()
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  skip_extension("Python's C headers (python3-dev) were not found")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

set(sources module processor pool batch program program_inputs program_rows program_products
  program_attention program_mixing router routes sampling)
list(TRANSFORM sources REPLACE ".+" "${src}/\\0.cpp")
nanobind_add_module(_native NOMINSIZE ${sources})
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION ${package})

# The arithmetic is compiled once for each instruction set, and chosen at run time.
include(CheckCXXCompilerFlag)
function(add_variant name)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("-Werror ${flags}" can_build_${name})
  if(can_build_${name})
    add_library(${name} OBJECT ${src}/variant.cpp)
    # Left to itself, the compiler could fuse a sum in one tile shape and not in another, and a
    # row's result would then depend on its batch.
    target_compile_options(${name} PRIVATE ${ARGN} -ffp-contract=off -Wall -Wextra)
    target_compile_definitions(${name} PRIVATE VARIANT=${name} VARIANT_${name})
    target_compile_definitions(_native PRIVATE HAVE_${name})
    target_link_libraries(_native PRIVATE ${name})
  endif()
endfunction()

add_variant(portable)
# A tile of a product needs all 16 registers. Without these, GCC spills a sum and loses a third.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(no_spills -fno-tree-ter -fira-region=one)
endif()
add_variant(avx2 -mavx2 -mfma -mf16c ${no_spills})
set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
add_variant(avx512 ${avx512_flags})
add_variant(avx512vnni ${avx512_flags} -mavx512vnni)
add_variant(avx512bf16 ${avx512_flags} -mavx512vnni -mavx512bf16)
