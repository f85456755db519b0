# Writes math_headers.inc, which includes every header of math/, so that functions.def can call a
# new one without a second list.
file(GLOB math_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/math/*.h)
list(TRANSFORM math_headers REPLACE "^.+$" "#include \"\\0\"\n")
string(JOIN "" math_includes ${math_headers})
file(CONFIGURE OUTPUT math_headers.inc CONTENT "${math_includes}")
