// Runs an elementwise kernel over any strides, and distributes it over the thread pool.
#include "base/half.h"
#include "functions.h"
#include "range_errors.h"
#include "runtime/float_mode.h"
#include "runtime/registry.h"
#include "runtime/thread_pool.h"
#include "runtime/tuning.h"

typedef struct {
    fx_map_kernel *kernel;
    fx_function function;
    fx_type in_type, out_type;
    fx_type kernel_out_type; // float64 kernels write only float64
    const char *in;
    char *out;
    ptrdiff_t in_stride, out_stride; // in bytes
    int64_t count;
    _Atomic fx_range_errors errors; // of all threads
} map_call;

FX_INLINE void store_narrowed_as(fx_type type, char *out, ptrdiff_t stride, const double *results,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++) fx_store_rounded(type, out + i * stride, results[i]);
}

// Rounds float64 results once, to `type`. `stride` is in bytes.
static void store_narrowed(fx_type type, char *out, ptrdiff_t stride, const double *results,
                           int64_t count) {
    switch (type) {
    case FX_FLOAT32: store_narrowed_as(FX_FLOAT32, out, stride, results, count); return;
    case FX_FLOAT16: store_narrowed_as(FX_FLOAT16, out, stride, results, count); return;
    case FX_BFLOAT16: store_narrowed_as(FX_BFLOAT16, out, stride, results, count); return;
    case FX_FLOAT64:
    case FX_TYPE_COUNT: break;
    }
    FX_TRAP();
}

// A result of 0 or infinity is exact, or else the kernel has reported it.
static fx_range_errors find_narrowing_errors(fx_type type, const double *results, int64_t count) {
    fx_range_errors errors = 0;
    const fx_normal_range range = fx_get_normal_range(type);
    for (int64_t i = 0; i < count; i++) {
        fx_range_errors result_errors = fx_classify_result(range, results[i]);
        if (FX_UNLIKELY(result_errors) && results[i] != 0 && isfinite(results[i]))
            errors |= result_errors;
    }
    return errors;
}

static fx_range_errors map_range(const map_call *call, int64_t begin, int64_t end) {
    int in_size = fx_get_type_size(call->in_type), out_size = fx_get_type_size(call->out_type);
    bool narrow = call->kernel_out_type != call->out_type;
    bool gather = call->in_stride != in_size, scatter = narrow || call->out_stride != out_size;
    bool stream = !gather && !scatter && call->in != call->out &&
                  call->count * out_size >= FX_MAP_STREAM_BYTES;
    _Alignas(FX_CACHE_LINE) double inputs[FX_MAP_BUFFER_ELEMENTS], outputs[FX_MAP_BUFFER_ELEMENTS];
    fx_range_errors errors = 0;
    for (int64_t count; begin < end; begin += count) {
        count = gather || scatter ? fx_min(end - begin, FX_MAP_BUFFER_ELEMENTS) : end - begin;
        const char *in = call->in + begin * call->in_stride;
        char *out = call->out + begin * call->out_stride;
        if (gather) fx_copy_strided(call->in_type, inputs, in_size, in, call->in_stride, count);
        errors |= call->kernel(gather ? (char *)inputs : in, scatter ? (char *)outputs : out, count,
                               stream);
        if (narrow) {
            if (fx_reports_range_errors(call->function))
                errors |= find_narrowing_errors(call->out_type, outputs, count);
            store_narrowed(call->out_type, out, call->out_stride, outputs, count);
        } else if (scatter) {
            fx_copy_strided(call->out_type, out, call->out_stride, outputs, out_size, count);
        }
    }
    return errors;
}

static void map_items(fx_job *job, int64_t begin, int64_t end, int worker) {
    map_call *call = job->context;
    fx_range_errors errors = map_range(call, begin * FX_MAP_ITEM_ELEMENTS,
                                       fx_min(end * FX_MAP_ITEM_ELEMENTS, call->count));
    if (errors & ~call->errors) call->errors |= errors;
}

// Whether the output overlaps itself, or the input at other indices.
static bool must_run_in_order(const map_call *call) {
    if (call->out_stride == 0) return true;
    if (call->in == call->out && call->in_stride == call->out_stride) return false;
    intptr_t in = (intptr_t)call->in, in_span = (call->count - 1) * call->in_stride;
    intptr_t out = (intptr_t)call->out, out_span = (call->count - 1) * call->out_stride;
    return in + fx_min(in_span, 0) < out + fx_max(out_span, 0) + fx_get_type_size(call->out_type) &&
           out + fx_min(out_span, 0) < in + fx_max(in_span, 0) + fx_get_type_size(call->in_type);
}

fx_function fx_find_function(const char *function_name) {
#define FX_FUNCTION(id, name, ...)                                                                 \
    if (strcmp(function_name, name) == 0) return id;
#include "functions.def"
    return -1;
}

fx_range_errors fx_map(fx_function function, fx_type in_type, const char *in, ptrdiff_t in_stride,
                       fx_type out_type, char *out, ptrdiff_t out_stride, int64_t count) {
    if (function < 0 || function >= FX_FUNCTION_COUNT) FX_TRAP();
    const fx_type compute_type = fx_get_compute_type(in_type);
    fx_map_kernels *kernels = fx_get_kernels(fx_get_active_backend(), compute_type)->map;
    fx_type kernel_out_type = compute_type == FX_FLOAT64 ? FX_FLOAT64 : out_type;
    map_call call = {.kernel = (*kernels)[function][in_type][kernel_out_type],
                     .function = function,
                     .in_type = in_type,
                     .out_type = out_type,
                     .kernel_out_type = kernel_out_type,
                     .in = in,
                     .out = out,
                     .in_stride = in_stride,
                     .out_stride = out_stride,
                     .count = count};
    int threads =
        fx_choose_thread_count((double)count, FX_MAP_ELEMENTS_PER_THREAD, fx_get_num_threads());
    if (threads > 1 && !must_run_in_order(&call)) {
        fx_parallel_for(&(fx_job){.run = map_items,
                                  .context = &call,
                                  .item_count = fx_divide_up(count, FX_MAP_ITEM_ELEMENTS),
                                  .max_chunk = FX_MAP_CHUNK_ITEMS,
                                  .thread_count = threads});
        return call.errors;
    }
    fx_float_mode mode = fx_enter_default_mode();
    fx_range_errors errors = map_range(&call, 0, count);
    fx_restore_mode(mode);
    return errors;
}
