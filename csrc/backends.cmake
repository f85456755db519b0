# Compiles the kernels for each back end, and writes the table that runtime/registry.c reads.

# Compiles `sources` once over one SIMD header and compute type. Their exported names end in `unit`.
function(add_unit target unit simd bits sources flags)
  if(NOT TARGET ${target})
    add_library(${target} OBJECT ${sources})
    target_compile_options(${target} PRIVATE ${flags})
    target_compile_definitions(${target} PRIVATE FX_UNIT=${unit} FX_BITS=${bits} FX_SIMD=${simd}
                                                 FX_SIMD_HEADER="${simd}.h" ${ARGN})
    target_link_libraries(_fastexp PRIVATE ${target})
  endif()
endfunction()

function(declare_symbol declaration)
  set_property(GLOBAL APPEND PROPERTY declarations "extern ${declaration}")
endfunction()

function(join_features result)
  string(JOIN " | FX_CPU_" features 0 ${ARGN})
  set(${result} "${features}" PARENT_SCOPE)
endfunction()

# Compiles attention/kernels/`pass`.c over gemm/`gemm`.h, and appends its row to `attention_rows`.
# The remaining arguments are the CPU features that the row requires.
function(add_attention_kernel pass gemm simd bits flags)
  set(loop ${pass})
  if(simd STREQUAL scalar AND pass STREQUAL decode)
    set(loop prefill) # with one lane, it exports the decode kernel too
  endif()
  set(unit ${gemm}_${simd}_${bits})
  add_unit(${loop}_${unit} ${unit} ${simd} ${bits} attention/kernels/${loop}.c "${flags}"
           FX_GEMM=${gemm} FX_GEMM_HEADER="gemm/${gemm}.h")
  declare_symbol("const fx_attention_kernel fx_${pass}_${unit}")
  join_features(features ${ARGN})
  set(attention_rows "${attention_rows}{&fx_${pass}_${unit}, ${features}}, " PARENT_SCOPE)
endfunction()

# SIMD      the header in simd/; back ends that name the same one share its kernels
# FLAGS     compiler flags
# REQUIRES  the CPU features of runtime/cpu.h that it requires
# PREFERS   the features without which it ranks below the back end before it
# KERNELS   float32 attention kernels as PASS/GEMM, preferred in order to the FMA kernel of that
#           pass. The variables GEMM_flags and GEMM_requires, as in int16_flags, add to the above.
function(add_backend name)
  if(FASTEXP_BACKENDS AND NOT name IN_LIST FASTEXP_BACKENDS AND NOT name STREQUAL scalar)
    return()
  endif()
  cmake_parse_arguments(arg "" "SIMD" "FLAGS;REQUIRES;PREFERS;KERNELS" ${ARGN})
  join_features(required ${arg_REQUIRES})
  join_features(preferred ${arg_PREFERS})
  set(members ".name = \"${name}\", .required_features = ${required}, .preferred_features = ${preferred}")
  foreach(bits 32 64)
    set(unit ${arg_SIMD}_${bits})
    add_unit(${unit} ${unit} ${arg_SIMD} ${bits}
             "elementwise/kernel.c;reductions/kernel.c;attention/kernels/combine.c" "${arg_FLAGS}")
    declare_symbol("fx_map_kernels fx_map_${unit}")
    declare_symbol("const fx_reduction_kernel fx_reduction_${unit}")
    string(APPEND members ", .float${bits} = {&fx_map_${unit}, &fx_reduction_${unit}}")
    foreach(pass decode prefill backward)
      foreach(kernel IN LISTS arg_KERNELS)
        if(bits EQUAL 32 AND kernel MATCHES "^${pass}/(.+)")
          set(gemm ${CMAKE_MATCH_1})
          add_attention_kernel(${pass} ${gemm} ${arg_SIMD} 32 "${arg_FLAGS};${${gemm}_flags}"
                               ${${gemm}_requires})
        endif()
      endforeach()
      add_attention_kernel(${pass} fma ${arg_SIMD} ${bits} "${arg_FLAGS}")
    endforeach()
  endforeach()
  if(has_extended_range)
    add_unit(scalar_128 scalar_128 scalar 128 attention/kernels/combine.c "")
    add_attention_kernel(prefill fma scalar 128 "")
  endif()
  set(backend_rows "    {${members}, .attention = {${attention_rows}}},\n${backend_rows}" PARENT_SCOPE)
endfunction()

function(write_backend_table)
  get_property(declarations GLOBAL PROPERTY declarations)
  list(REMOVE_DUPLICATES declarations)
  list(JOIN declarations ";\n" declarations)
  file(CONFIGURE OUTPUT backends.inc CONTENT
       "${declarations};\n\nstatic const fx_backend compiled_backends[] = {\n${backend_rows}};\n")
endfunction()
