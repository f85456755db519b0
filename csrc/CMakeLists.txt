cmake_minimum_required(VERSION 3.24)
project(fastexp C)

set(FASTEXP_BACKENDS "" CACHE STRING "The back ends to build besides scalar; empty for all")
option(FASTEXP_EMULATE_X86 "For tests: build the AVX-512 back ends over portable intrinsics" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(. include ${CMAKE_BINARY_DIR})
# Every FMA is written out, so that no compiler's choice changes a result.
add_compile_options(-Wall -Wextra -Wno-unused-parameter -ffp-contract=off -fno-math-errno
                    -fno-strict-aliasing)

add_custom_command(
  OUTPUT module.c
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/generate_module.py module.c
  DEPENDS python/generate_module.py python/glue.h include/fastexp.h include/testing.h
          attention/params.h)

file(GLOB baseline_sources CONFIGURE_DEPENDS runtime/*.c attention/*.c elementwise/*.c
     reductions/*.c python/*.c)
list(FILTER baseline_sources EXCLUDE REGEX "/kernel\\.c$")
Python_add_library(_fastexp MODULE module.c ${baseline_sources})
set_target_properties(_fastexp PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_fastexp PRIVATE Py_LIMITED_API=0x030E0000)
target_include_directories(_fastexp SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_fastexp PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
install(TARGETS _fastexp DESTINATION fastexp)
include(elementwise/math_headers.cmake)

# Attention's last fallback, where long double has a wider exponent range than double.
include(CheckTypeSize)
check_type_size("long double" long_double_size)
if(long_double_size EQUAL 16)
  set(has_extended_range ON)
  add_compile_definitions(FX_HAS_EXTENDED_RANGE)
endif()

include(backends.cmake)

# The back ends, from the most basic to the best.
add_backend(scalar SIMD scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Tuned for Zen 3, as CFLAGS might ask, GCC 12 makes attention a quarter slower.
  set(avx2 -mtune=generic -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  set(vnni_flags -mavx512vnni)
  set(bf16_flags -mavx512bf16)
  if(FASTEXP_EMULATE_X86)
    include(../tests/emulation/emulation.cmake) # replaces the AVX-512 flags
  endif()
  add_backend(avx2 SIMD avx2 FLAGS ${avx2} REQUIRES AVX2 KERNELS prefill/int16)
  set(int16_flags ${vnni_flags})
  set(int16_requires AVX512_VNNI)
  add_backend(avx512 SIMD avx512 FLAGS ${avx512} REQUIRES AVX512 KERNELS prefill/int16)
  add_backend(avx512_bf16 SIMD avx512 FLAGS ${avx512} REQUIRES AVX512_BF16
              PREFERS FAST_BF16 KERNELS decode/bf16 prefill/bf16 prefill/int16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's early scheduler hoists a register tile's loads until its sums spill.
  add_compile_options($<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_backend(neon SIMD neon REQUIRES NEON)
  add_backend(neon_bf16 SIMD neon FLAGS -march=armv8.2-a+bf16 REQUIRES NEON_BF16 PREFERS FAST_BF16
              KERNELS prefill/bfmmla)
  if(NOT APPLE)
    add_backend(sve SIMD sve FLAGS -march=armv8.2-a+sve REQUIRES SVE)
    add_backend(sve_bf16 SIMD sve FLAGS -march=armv8.2-a+sve+bf16 REQUIRES SVE_BF16
                KERNELS prefill/bfmmla)
  endif()
endif()
write_backend_table()
