// Each check_* function returns true, or sets `error` and returns false.
#include "validate.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/compiler.h"

// Messages

__attribute__((cold, format(printf, 2, 3))) static bool reject(fx_error *error, const char *format,
                                                               ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    error->kind = FX_VALUE_ERROR;
    return false;
}

typedef struct {
    char text[128];
} short_string;

// "2, 3", or a truncated list that ends in "...".
static short_string join_integers(const intptr_t *values, int count) {
    short_string list = {""};
    int length = 0;
    for (int i = 0; i < count; i++) {
        if (length > (int)sizeof list.text - 32) {
            strcpy(list.text + length, ", ...");
            break;
        }
        length += snprintf(list.text + length, 24, "%s%" PRIdPTR, i ? ", " : "", values[i]);
    }
    return list;
}

// As Python prints a tuple.
FX_NOINLINE short_string format_shape(const intptr_t *sizes, int ndim) {
    short_string tuple = {"("};
    strcat(strcat(tuple.text, join_integers(sizes, ndim).text), ndim == 1 ? ",)" : ")");
    return tuple;
}

static bool reject_shape(const fx_array *array, const char *name, const char *expected,
                         fx_error *error) {
    return reject(error, "%s has shape %s, but needs %s", name,
                  format_shape(array->shape, array->ndim).text, expected);
}

// `meaning` says what the range [low, high] is.
static bool reject_element(const char *name, const intptr_t *index, int ndim, int64_t value,
                           int64_t low, int64_t high, const char *meaning, fx_error *error) {
    return reject(error, "%s%s%s%s is %" PRId64 ", outside %" PRId64 " to %" PRId64 " (%s)", name,
                  ndim ? "[" : "", join_integers(index, ndim).text, ndim ? "]" : "", value, low,
                  high, meaning);
}

// Shapes

// The sizes that the options are checked against.
typedef struct {
    int batch_ndim;
    const intptr_t *batch;
    int64_t heads, queries, keys;
} problem_sizes;

typedef struct {
    int64_t heads, rows, columns;
} operand_sizes;

static operand_sizes get_operand_sizes(const fx_array *array, fx_batch_layout layout) {
    bool is_packed = layout == FX_BATCH_PACKED;
    return (operand_sizes){fx_get_axis_size(array, is_packed ? 2 : 3),
                           fx_get_axis_size(array, is_packed ? 3 : 2), fx_get_axis_size(array, 1)};
}

static int64_t multiply_saturating(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

// `owner` is the possessive that names the target shape.
static bool check_broadcast(const fx_array *array, const char *name, const intptr_t *target,
                            int ndim, const char *owner, fx_error *error) {
    bool is_valid = array->ndim <= ndim;
    for (int axis = 1; is_valid && axis <= array->ndim; axis++)
        is_valid = fx_get_axis_size(array, axis) == 1 ||
                   fx_get_axis_size(array, axis) == target[ndim - axis];
    return is_valid || reject(error, "%s has shape %s, which does not broadcast to %s %s", name,
                              format_shape(array->shape, array->ndim).text, owner,
                              format_shape(target, ndim).text);
}

static bool check_operand_axes(const fx_attention_params *params, const char *const names[3],
                               fx_error *error) {
    const fx_array *operands[] = {&params->q, &params->k, &params->v};
    for (int i = 0; i < 3; i++) {
        int ndim = operands[i]->ndim;
        const char *expected = NULL;
        switch (params->batch_layout) {
        case FX_BATCH_DENSE:
            if (ndim < 2) expected = "at least (length, size)";
            break;
        case FX_BATCH_PACKED:
            if (ndim != 3) expected = "(total, heads, size)";
            break;
        case FX_BATCH_PAGED:
            if (ndim != 4)
                expected = i ? "(pages, heads, page_size, size)" : "(batch, heads, queries, size)";
            break;
        }
        if (expected) return reject_shape(operands[i], names[i], expected, error);
    }
    return true;
}

static bool check_operands(const fx_attention_params *params, problem_sizes *sizes,
                           fx_error *error) {
    fx_batch_layout layout = params->batch_layout;
    const char *k_name = layout == FX_BATCH_PAGED ? "k_pages" : "k";
    const char *v_name = layout == FX_BATCH_PAGED ? "v_pages" : "v";
    if (!check_operand_axes(params, (const char *[]){"q", k_name, v_name}, error)) return false;
    operand_sizes q = get_operand_sizes(&params->q, layout);
    operand_sizes k = get_operand_sizes(&params->k, layout);
    operand_sizes v = get_operand_sizes(&params->v, layout);
    if (k.columns != q.columns)
        return reject(error, "%s has head size %" PRId64 ", but q has %" PRId64, k_name, k.columns,
                      q.columns);
    if (v.rows != k.rows)
        return reject(error, "%s has %" PRId64 " keys, but %s has %" PRId64, v_name, v.rows, k_name,
                      k.rows);
    if (v.heads != k.heads)
        return reject(error, "%s has %" PRId64 " heads, but %s has %" PRId64, v_name, v.heads,
                      k_name, k.heads);
    if (k.heads ? q.heads % k.heads : q.heads)
        return reject(error, "%s has %" PRId64 " heads, which does not divide q's %" PRId64, k_name,
                      k.heads, q.heads);
    bool is_q_too_large = q.columns > FX_MAX_HEAD_SIZE;
    if (is_q_too_large || v.columns > FX_MAX_HEAD_SIZE)
        return reject(error, "%s has head size %" PRId64 "; the largest is %d",
                      is_q_too_large ? "q" : v_name, is_q_too_large ? q.columns : v.columns,
                      FX_MAX_HEAD_SIZE);
    *sizes = (problem_sizes){.heads = q.heads, .queries = q.rows, .keys = k.rows};
    return true;
}

static bool check_out_size(const fx_shape *out, int64_t keys, fx_error *error) {
    int64_t row_count = 1;
    for (int axis = 0; axis < out->ndim - 1; axis++)
        row_count = multiply_saturating(row_count, out->sizes[axis]);
    int64_t score_count;
    if (keys > FX_MAX_POSITION || row_count > FX_MAX_POSITION ||
        __builtin_mul_overflow(row_count, keys, &score_count))
        return reject(error, "q and k are too large: %s x %" PRId64 " scores overflow 64 bits",
                      format_shape(out->sizes, out->ndim - 1).text, keys);
    if (multiply_saturating(row_count, out->sizes[out->ndim - 1]) >= FX_MAX_POSITION)
        return reject(error, "q and v are too large: no memory can hold a result of shape %s",
                      format_shape(out->sizes, out->ndim).text);
    return true;
}

// Integer arrays

static bool check_present(const fx_array *array, const char *name, fx_error *error) {
    if (array->data) return true;
    reject(error, "%s must hold integers of at most 64 bits, not None", name);
    error->kind = FX_TYPE_ERROR;
    return false;
}

// Element `index` of an int64 array that broadcasts to one axis.
static int64_t get_sequence_value(const fx_array *array, int64_t index) {
    return *(int64_t *)(array->data +
                        (fx_get_axis_size(array, 1) > 1 ? index * array->strides[0] : 0));
}

// Checks that `array` broadcasts to the batch, and has values in [low, high].
static bool check_per_sequence(const fx_array *array, const char *name, const problem_sizes *sizes,
                               int64_t low, int64_t high, const char *meaning, fx_error *error) {
    if (!array->data) return true;
    if (!check_broadcast(array, name, sizes->batch, sizes->batch_ndim, "the batch's", error))
        return false;
    intptr_t index[FX_MAX_NDIM];
    for (int axis = 0; axis < array->ndim; axis++) {
        if (!array->shape[axis]) return true;
        index[axis] = 0;
    }
    for (const char *element = array->data;;) {
        int64_t value = *(const int64_t *)element;
        if (value < low || value > high)
            return reject_element(name, index, array->ndim, value, low, high, meaning, error);
        // An axis of stride 0 is visited once, since its size is not bounded by memory.
        int axis = array->ndim - 1;
        for (; axis >= 0 && (!array->strides[axis] || index[axis] + 1 == array->shape[axis]);
             axis--) {
            element -= index[axis] * array->strides[axis];
            index[axis] = 0;
        }
        if (axis < 0) return true;
        index[axis]++;
        element += array->strides[axis];
    }
}

// `operand` names the array of `row_count` rows that `array` divides into sequences.
static bool check_cu_seqlens(const fx_array *array, const char *name, const char *operand,
                             int64_t row_count, fx_error *error) {
    if (!check_present(array, name, error)) return false;
    if (array->ndim != 1 || !array->shape[0])
        return reject_shape(array, name, "(sequences + 1,)", error);
    const int64_t *starts = (const int64_t *)array->data;
    int64_t last = array->shape[0] - 1;
    if (starts[0]) return reject(error, "%s[0] is %" PRId64 ", but must be 0", name, starts[0]);
    for (int64_t i = 1; i <= last; i++)
        if (starts[i] < starts[i - 1])
            return reject(error,
                          "%s[%" PRId64 "] is %" PRId64 ", less than the %" PRId64 " before it",
                          name, i, starts[i], starts[i - 1]);
    return starts[last] == row_count ||
           reject(error, "%s[%" PRId64 "] is %" PRId64 ", but %s has %" PRId64 " rows", name, last,
                  starts[last], operand, row_count);
}

// Batch layouts. Each function sets the batch in `sizes`, and the shape of `out`.

static void infer_out_shape_from_q(const fx_attention_params *params, int ndim, fx_shape *out) {
    out->ndim = ndim;
    for (int axis = 2; axis <= ndim; axis++)
        out->sizes[ndim - axis] = fx_get_axis_size(&params->q, axis);
    out->sizes[ndim - 1] = fx_get_axis_size(&params->v, 1);
}

static short_string format_batch_axes(const fx_array *array) {
    return format_shape(array->shape, (int)fx_max(array->ndim - 3, 0));
}

static bool check_dense_batch(const fx_attention_params *params, problem_sizes *sizes,
                              fx_shape *out, fx_error *error) {
    const fx_array *q = &params->q, *k = &params->k, *v = &params->v;
    infer_out_shape_from_q(params, (int)fx_max(q->ndim, fx_max(k->ndim, v->ndim)), out);
    for (int axis = 4; axis <= out->ndim; axis++) {
        intptr_t *size = &out->sizes[out->ndim - axis];
        int64_t k_size = fx_get_axis_size(k, axis), v_size = fx_get_axis_size(v, axis);
        if (*size == 1) *size = k_size == 1 ? v_size : k_size;
        if ((k_size != 1 && k_size != *size) || (v_size != 1 && v_size != *size))
            return reject(error, "the batch axes of q %s, k %s and v %s do not broadcast",
                          format_batch_axes(q).text, format_batch_axes(k).text,
                          format_batch_axes(v).text);
    }
    sizes->batch = out->sizes;
    sizes->batch_ndim = (int)fx_max(out->ndim - 3, 0);
    return check_per_sequence(&params->kv_lengths, "kv_lengths", sizes, 0, sizes->keys,
                              "the keys in k", error);
}

static bool check_packed_batch(fx_attention_params *params, problem_sizes *sizes, fx_shape *out,
                               fx_error *error) {
    const fx_array *q_starts = &params->cu_seqlens_q_array, *k_starts = &params->cu_seqlens_k_array;
    if (!check_cu_seqlens(q_starts, "cu_seqlens_q", "q", sizes->queries, error) ||
        !check_cu_seqlens(k_starts, "cu_seqlens_k", "k", sizes->keys, error))
        return false;
    if (k_starts->shape[0] != q_starts->shape[0])
        return reject(error,
                      "cu_seqlens_k has %" PRIdPTR " entries, but cu_seqlens_q has %" PRIdPTR,
                      k_starts->shape[0], q_starts->shape[0]);
    params->cu_seqlens_q = (const int64_t *)q_starts->data;
    params->cu_seqlens_k = (const int64_t *)k_starts->data;
    params->packed_sequences = q_starts->shape[0] - 1;
    infer_out_shape_from_q(params, 3, out);
    sizes->batch = (const intptr_t *)&params->packed_sequences;
    sizes->batch_ndim = 1;

    if (!params->kv_lengths.data) return true;
    if (!check_broadcast(&params->kv_lengths, "kv_lengths", sizes->batch, 1, "the batch's", error))
        return false;
    for (intptr_t i = 0; i < params->packed_sequences; i++) {
        int64_t length = get_sequence_value(&params->kv_lengths, i);
        int64_t limit = params->cu_seqlens_k[i + 1] - params->cu_seqlens_k[i];
        if (length < 0 || length > limit)
            return reject_element("kv_lengths", &i, 1, length, 0, limit,
                                  "the keys of that sequence", error);
    }
    return true;
}

static bool check_paged_batch(const fx_attention_params *params, problem_sizes *sizes,
                              fx_shape *out, fx_error *error) {
    const fx_array *table = &params->block_table;
    intptr_t batch_size = params->q.shape[0], page_count = params->k.shape[0];
    int64_t page_size = params->k.shape[2];
    if (params->v.shape[0] != page_count)
        return reject(error, "v_pages has %" PRIdPTR " pages, but k_pages has %" PRIdPTR,
                      params->v.shape[0], page_count);
    if (!check_present(table, "block_table", error)) return false;
    if (table->ndim != 2 || table->shape[0] != batch_size)
        return reject(error, "block_table has shape %s, but needs (%" PRIdPTR ", max_pages)",
                      format_shape(table->shape, table->ndim).text, batch_size);
    infer_out_shape_from_q(params, 4, out);
    sizes->batch = out->sizes;
    sizes->batch_ndim = 1;
    sizes->keys = multiply_saturating(table->shape[1], page_size);
    if (!check_present(&params->kv_lengths, "kv_lengths", error) ||
        !check_per_sequence(&params->kv_lengths, "kv_lengths", sizes, 0, sizes->keys,
                            "the keys that block_table covers", error))
        return false;

    // Entries past a sequence's length are never read, and may hold any value.
    for (intptr_t i = 0; sizes->keys && i < batch_size; i++) {
        const int64_t *pages = (const int64_t *)table->data + i * table->shape[1];
        int64_t length = get_sequence_value(&params->kv_lengths, i);
        int64_t used_count = length / page_size + (length % page_size != 0);
        for (intptr_t j = 0; j < used_count; j++)
            if (pages[j] < 0 || pages[j] >= page_count)
                return reject_element("block_table", (intptr_t[]){i, j}, 2, pages[j], 0,
                                      page_count - 1, "the pages in k_pages", error);
    }
    return true;
}

static bool check_batch(fx_attention_params *params, problem_sizes *sizes, fx_shape *out,
                        fx_error *error) {
    switch (params->batch_layout) {
    case FX_BATCH_DENSE: return check_dense_batch(params, sizes, out, error);
    case FX_BATCH_PACKED: return check_packed_batch(params, sizes, out, error);
    case FX_BATCH_PAGED: return check_paged_batch(params, sizes, out, error);
    }
    __builtin_unreachable();
}

// Options

static bool check_per_score(const fx_array *array, const char *name, const fx_shape *out,
                            int64_t keys, fx_error *error) {
    if (!array->data) return true;
    fx_shape scores = *out;
    scores.sizes[scores.ndim - 1] = keys;
    return check_broadcast(array, name, scores.sizes, scores.ndim, "the scores'", error);
}

static bool check_per_head(const fx_array *array, const char *name, int64_t heads,
                           fx_error *error) {
    return !array->data || (array->ndim == 1 && array->shape[0] == heads) ||
           reject(error, "%s has shape %s, but needs one entry a head: (%" PRId64 ",)", name,
                  format_shape(array->shape, array->ndim).text, heads);
}

static bool check_finite(double value, const char *name, fx_error *error) {
    return isfinite(value) ||
           reject(error, "%s must be finite, not %g", name, isnan(value) ? fabs(value) : value);
}

static bool check_scaling(fx_attention_params *params, fx_error *error) {
    if (!params->has_scale)
        params->scale = 1 / sqrt((double)fx_max(fx_get_axis_size(&params->q, 1), 1));
    if (!check_finite(params->scale, "scale", error) ||
        !check_finite(params->softcap, "softcap", error))
        return false;
    return !params->has_softcap || params->softcap > 0 ||
           reject(error, "softcap must be positive, or None for no cap, not %g", params->softcap);
}

static bool check_dropout(const fx_attention_params *params, fx_error *error) {
    double probability = params->dropout_p;
    if (!check_finite(probability, "dropout_p", error)) return false;
    if (probability < 0 || probability > 1)
        return reject(error, "dropout_p must be from 0 to 1, not %.15g", probability);
    return !probability || params->has_dropout_seed ||
           reject(error,
                  "dropout_seed is needed, since dropout_p is %g: pass the same integer to the "
                  "forward and backward calls",
                  probability);
}

static bool check_window(fx_attention_params *params, fx_error *error) {
    if (!params->has_window) params->window_left = params->window_right = FX_UNBOUNDED;
    if (params->window_left < 0 || params->window_right < 0)
        return reject(error,
                      "window has a negative side, %" PRId64 "; None leaves a side unbounded",
                      fx_min(params->window_left, params->window_right));
    if (params->causal) params->window_right = 0;
    return true;
}

// The window is resolved.
static bool check_q_offset(fx_attention_params *params, const problem_sizes *sizes,
                           fx_error *error) {
    if (params->has_q_offset) {
        const fx_array scalar = {.data = (char *)&params->q_offset};
        return check_per_sequence(params->q_offsets.data ? &params->q_offsets : &scalar, "q_offset",
                                  sizes, -FX_MAX_POSITION, FX_MAX_POSITION, "the positions allowed",
                                  error);
    }
    params->queries_at_end = params->batch_layout != FX_BATCH_DENSE;
    bool uses_positions = params->window_left < FX_UNBOUNDED ||
                          params->window_right < FX_UNBOUNDED || params->alibi_slopes_array.data;
    return params->queries_at_end || !uses_positions || sizes->queries == sizes->keys ||
           reject(error,
                  "q_offset is needed, since q has %" PRId64 " queries and k has %" PRId64
                  " keys: pass 0 if the queries are the first tokens, or \"end\" if they are the "
                  "newest",
                  sizes->queries, sizes->keys);
}

bool fx_validate_attention(fx_attention_params *params, fx_shape *out_shape, fx_error *error) {
    problem_sizes sizes = {0};
    return check_operands(params, &sizes, error) && check_batch(params, &sizes, out_shape, error) &&
           check_out_size(out_shape, sizes.keys, error) &&
           check_per_score(&params->mask, "mask", out_shape, sizes.keys, error) &&
           check_per_score(&params->bias, "bias", out_shape, sizes.keys, error) &&
           check_per_head(&params->alibi_slopes_array, "alibi_slopes", sizes.heads, error) &&
           check_per_head(&params->sinks_array, "sinks", sizes.heads, error) &&
           check_scaling(params, error) && check_dropout(params, error) &&
           check_window(params, error) && check_q_offset(params, &sizes, error);
}

bool fx_validate_result_shape(const fx_array *array, const char *name, const fx_shape *expected,
                              fx_error *error) {
    return fx_has_shape(array, expected->sizes, expected->ndim) ||
           reject(error, "%s has shape %s, but the result has %s", name,
                  format_shape(array->shape, array->ndim).text,
                  format_shape(expected->sizes, expected->ndim).text);
}

// The backward pass

static bool check_backward_input(const fx_array *array, const char *name, const char *result,
                                 const intptr_t *sizes, int ndim, fx_type type, fx_error *error) {
    static const char *const type_names[] = {[FX_FLOAT32] = "float32",
                                             [FX_FLOAT64] = "float64",
                                             [FX_FLOAT16] = "float16",
                                             [FX_BFLOAT16] = "bfloat16"};
    if (!fx_has_shape(array, sizes, ndim))
        return reject(error, "%s has shape %s, but the forward call's %s has %s", name,
                      format_shape(array->shape, array->ndim).text, result,
                      format_shape(sizes, ndim).text);
    if (array->type == type) return true;
    reject(error, "%s has type %s, but the forward call's %s has %s", name, type_names[array->type],
           result, type_names[type]);
    error->kind = FX_TYPE_ERROR;
    return false;
}

bool fx_validate_backward_inputs(const fx_attention_params *params, const fx_shape *out_shape,
                                 fx_error *error) {
    const intptr_t *sizes = out_shape->sizes;
    int ndim = out_shape->ndim;
    fx_type type = params->q.type;
    return check_backward_input(&params->dout, "dout", "result", sizes, ndim, type, error) &&
           check_backward_input(&params->out, "out", "result", sizes, ndim, type, error) &&
           check_backward_input(&params->lse, "lse", "log-sum-exp", sizes, ndim - 1,
                                fx_get_lse_type(params), error);
}
