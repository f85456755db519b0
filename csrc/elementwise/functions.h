// The constants and properties of the functions in functions.def that need no vector header.
#pragma once

#include "base/compiler.h"

enum {
#define FX_FUNCTION(id, ...) id,
#include "functions.def"
    FX_FUNCTION_COUNT
};

FX_INLINE bool fx_reports_range_errors(fx_function function) {
    switch (function) {
#define FX_FUNCTION(id, name, result, fast_range, reports_errors)                                  \
    case id: return reports_errors;
#include "functions.def"
    }
    FX_TRAP();
}
