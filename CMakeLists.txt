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

set(sources module hardware processor self_check pool batch program program_inputs program_rows
  program_products program_attention program_mixing router routes sampling screen compress)
list(TRANSFORM sources REPLACE ".+" "${src}/\\0.cpp")
nanobind_add_module(_native NOMINSIZE ${sources})
# As one file, they parse the standard headers only once.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION ${package})

# The arithmetic is compiled once for each instruction set, and chosen at run time.
include(CheckCXXCompilerFlag)
function(add_variant name source)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("-Werror ${flags}" can_build_${name})
  if(can_build_${name})
    add_library(${name} OBJECT ${src}/${source}.cpp)
    # Left to itself, the compiler could fuse a sum in one tile shape and not in another, and a
    # row's result would then depend on its batch.
    target_compile_options(${name} PRIVATE ${ARGN} -ffp-contract=off -Wall -Wextra)
    target_compile_definitions(${name} PRIVATE VARIANT=${name} VARIANT_${name})
    target_compile_definitions(_native PRIVATE HAVE_${name})
    target_link_libraries(_native PRIVATE ${name})
  endif()
endfunction()

add_variant(portable variant)
if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  return()
endif()
# A tile of a product needs all the registers. Without these, GCC spills sums, and AVX2 loses a third.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(avx2_no_spills -fno-tree-ter -fira-region=one)
  set(neon_no_spills -fno-schedule-insns)
endif()
add_variant(neon variant -march=armv8.2-a+dotprod ${neon_no_spills})
add_variant(avx2 variant -mavx2 -mfma -mf16c ${avx2_no_spills})
set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
add_variant(avx512 variant ${avx512_flags})
add_variant(avx512vnni variant ${avx512_flags} -mavx512vnni)
add_variant(avx512bf16 variant ${avx512_flags} -mavx512vnni -mavx512bf16)
# A new compiler may come with an assembler that does not know the tiles.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" can_assemble_tiles)
if(can_build_avx512vnni AND can_assemble_tiles AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_variant(amx amx ${avx512_flags} -mavx512vnni)
endif()
