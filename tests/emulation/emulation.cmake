# Compiles the AVX-512 back ends for AVX2, with this directory's immintrin.h first on the path.

find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h REQUIRED)

set(avx512 ${avx2} -Wno-psabi -I${CMAKE_CURRENT_LIST_DIR} -idirafter${SIMDE_INCLUDE_DIR})
set(vnni_flags "")
set(bf16_flags "")
add_compile_definitions(FX_EMULATED)

file(GLOB model_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*_model.c)
add_library(instruction_models OBJECT ${model_sources})
target_compile_options(instruction_models PRIVATE ${avx512} -O2)
target_link_libraries(_fastexp PRIVATE instruction_models)
