#include "problem.h"

#include <math.h>
#include <stdatomic.h>

#include "runtime/tuning.h"
#include "testing.h"
#include "validate.h"

static atomic_bool force_accurate_exp;

void fx_force_accurate_exp(bool is_forced) { force_accurate_exp = is_forced; }

static ptrdiff_t get_stride(const fx_array *array, int axis) {
    return fx_get_axis_size(array, axis) > 1 ? array->strides[array->ndim - axis] : 0;
}

static fx_layout get_layout(const fx_array *array) {
    return (fx_layout){array->type, get_stride(array, 3), get_stride(array, 2),
                       get_stride(array, 1)};
}

fx_type fx_get_attention_compute_type(const fx_attention_params *params) {
    // Such factors would magnify products that float32 had lost to underflow.
    const double scale = fabs(params->scale);
    if (scale > 0x1p60 || (scale && scale < 0x1p-60) || params->softcap > 0x1p60) return FX_FLOAT64;
    return params->q.type == FX_FLOAT64 || params->k.type == FX_FLOAT64 ||
                   params->v.type == FX_FLOAT64
               ? FX_FLOAT64
               : FX_FLOAT32;
}

static int choose_block_keys(const fx_attention_params *params) {
    const int64_t key_bytes = fx_get_axis_size(&params->k, 1) * fx_get_type_size(params->k.type) +
                              fx_get_axis_size(&params->v, 1) * fx_get_type_size(params->v.type);
    return key_bytes > FX_FULL_BLOCK_MAX_KEY_BYTES ? FX_MAX_BLOCK_KEYS / 2 : FX_MAX_BLOCK_KEYS;
}

fx_problem fx_describe_problem(const fx_attention_params *params) {
    const bool modifies_scores = fx_modifies_scores(params);
    const bool has_wide_terms =
        (params->bias.data && params->bias.type == FX_FLOAT64) || params->alibi_slopes;
    return (fx_problem){
        .params = params,
        .q = get_layout(&params->q),
        .k = get_layout(&params->k),
        .v = get_layout(&params->v),
        .out = get_layout(&params->out),
        .lse = {params->lse.type, get_stride(&params->lse, 2), get_stride(&params->lse, 1), 0},
        .mask = get_layout(&params->mask),
        .bias = get_layout(&params->bias),
        .dout = get_layout(&params->dout),
        .dq = get_layout(&params->dq),
        .dk = get_layout(&params->dk),
        .dv = get_layout(&params->dv),
        .dbias = get_layout(&params->dbias),
        .kv_head_count = fx_get_axis_size(&params->k, 3),
        .query_heads_per_kv_head =
            fx_get_axis_size(&params->q, 3) / fx_get_axis_size(&params->k, 3),
        .head_size = (int)fx_get_axis_size(&params->q, 1),
        .value_size = (int)fx_get_axis_size(&params->v, 1),
        .block_keys = choose_block_keys(params),
        .page_size = fx_get_axis_size(&params->k, 2),
        .k_page_stride = get_stride(&params->k, 4),
        .v_page_stride = get_stride(&params->v, 4),
        .compute_type = params->dq.data ? params->dq.type : fx_get_attention_compute_type(params),
        .modifies_scores = modifies_scores,
        .deferred_scale = modifies_scores ? 1 : params->scale,
        .use_approximate_exp = fx_get_type_size(params->out.type) == 2 && !force_accurate_exp,
        .has_wide_terms = has_wide_terms,
        // PyTorch keeps float32 probabilities in these cases, so twice its error is a tighter
        // bound.
        .recomputes_delta = fx_get_type_size(params->out.type) == 2 &&
                            (params->dbias.data || params->dropout_p ||
                             fx_get_axis_size(&params->q, 1) != fx_get_axis_size(&params->v, 1)),
        .has_float32_bias_sum = params->bias.data && !has_wide_terms &&
                                fx_get_attention_compute_type(params) == FX_FLOAT32,
    };
}

int64_t fx_count_sequences(const fx_attention_params *params) {
    if (params->cu_seqlens_q) return params->packed_sequences;
    int64_t count = 1;
    for (int axis = 4; axis <= params->out.ndim; axis++)
        count *= fx_get_axis_size(&params->out, axis);
    return count;
}

// The address of a batch entry, in an array that has `inner_axes` after the batch axes.
static char *locate_entry(const fx_attention_params *params, const fx_array *array, int inner_axes,
                          int64_t batch_index) {
    if (params->cu_seqlens_q)
        return array->data + (inner_axes ? 0 : batch_index * get_stride(array, 1));
    char *entry = array->data;
    if (params->out.ndim == 4) return entry + batch_index * get_stride(array, inner_axes + 1);
    for (int axis = 1; batch_index; axis++) {
        const int64_t size = fx_get_axis_size(&params->out, 3 + axis), dividend = batch_index;
        batch_index = batch_index < size ? 0 : batch_index / size;
        entry += (dividend - batch_index * size) * get_stride(array, inner_axes + axis);
    }
    return entry;
}

#define LOCATE(name, inner_axes)                                                                   \
    (params->name.data ? locate_entry(params, &params->name, inner_axes, batch_index) : NULL)

void fx_describe_sequence(fx_sequence *sequence, const fx_attention_params *params,
                          int64_t batch_index) {
    const bool is_paged = params->block_table.data;
    *sequence = (fx_sequence){
        .q = LOCATE(q, 3),
        .k = is_paged ? params->k.data : LOCATE(k, 3),
        .v = is_paged ? params->v.data : LOCATE(v, 3),
        .mask = LOCATE(mask, 3),
        .bias = LOCATE(bias, 3),
        .out = LOCATE(out, 3),
        .lse = LOCATE(lse, 2),
        .row_max = LOCATE(row_max, 2),
        .pages = (const int64_t *)LOCATE(block_table, 1),
        .query_count = fx_get_axis_size(&params->q, 2),
        .key_count = fx_get_axis_size(&params->k, 2),
        .q_offset = params->q_offset,
        .batch_index = batch_index,
    };
    if (params->cu_seqlens_q) {
        const int64_t first_query = params->cu_seqlens_q[batch_index];
        const int64_t first_key = params->cu_seqlens_k[batch_index];
        sequence->query_count = params->cu_seqlens_q[batch_index + 1] - first_query;
        sequence->key_count = params->cu_seqlens_k[batch_index + 1] - first_key;
        sequence->q += first_query * get_stride(&params->q, 2);
        sequence->k += first_key * get_stride(&params->k, 2);
        sequence->v += first_key * get_stride(&params->v, 2);
        sequence->out += first_query * get_stride(&params->out, 2);
        if (sequence->lse) sequence->lse += first_query * get_stride(&params->lse, 1);
    }
    if (params->kv_lengths.data) sequence->key_count = *(int64_t *)LOCATE(kv_lengths, 0);
    if (params->q_offsets.data) sequence->q_offset = *(int64_t *)LOCATE(q_offsets, 0);
    if (params->queries_at_end) sequence->q_offset = sequence->key_count - sequence->query_count;
}

fx_sequence_gradients fx_describe_gradients(const fx_attention_params *params,
                                            int64_t batch_index) {
    fx_sequence_gradients gradients = {LOCATE(dout, 3), LOCATE(dq, 3), LOCATE(dk, 3), LOCATE(dv, 3),
                                       LOCATE(dbias, 3)};
    if (params->cu_seqlens_q) {
        gradients.dout += params->cu_seqlens_q[batch_index] * get_stride(&params->dout, 2);
        gradients.dq += params->cu_seqlens_q[batch_index] * get_stride(&params->dq, 2);
        gradients.dk += params->cu_seqlens_k[batch_index] * get_stride(&params->dk, 2);
        gradients.dv += params->cu_seqlens_k[batch_index] * get_stride(&params->dv, 2);
    }
    return gradients;
}
