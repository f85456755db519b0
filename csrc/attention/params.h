// The parameters of one attention call. cffi reads this file too.
#pragma once

#include "fastexp.h"

// Argument types. A member of type fx_<kind>_arg is filled from the Python argument of the same
// name (without an `_array` suffix) by fx_py_read_<kind>, which also sets has_<name> if that
// exists. python/generate_module.py derives the table from the struct. An absent argument leaves
// zeros.
typedef fx_array fx_operand_arg;  // floats; required
typedef fx_array fx_floats_arg;   // floats
typedef fx_array fx_mask_arg;     // bool
typedef fx_array fx_bias_arg;     // floats; an integer array is rejected as a likely mask
typedef fx_array fx_integers_arg; // a private int64 copy, whose broadcast axes have stride 0
typedef fx_array fx_indices_arg;  // a private, C-contiguous int64 copy
typedef double fx_number_arg;
typedef bool fx_flag_arg;
typedef uint64_t fx_seed_arg; // a negative integer is taken modulo 2^64

// The axes of q, k and v, as the public functions take them.
typedef enum {
    FX_BATCH_DENSE,  // (..., heads, rows, columns)
    FX_BATCH_PACKED, // (rows, heads, columns); fx_attention takes views with the heads first
    FX_BATCH_PAGED,  // q is (batch, heads, rows, columns); k and v (pages, heads, page size,
                     // columns)
} fx_batch_layout;

typedef struct {
    fx_batch_layout batch_layout;

    // Arguments. All arrays broadcast against `out`, except for the heads of k and v.
    fx_operand_arg q, k, v;
    fx_mask_arg mask;                                      // (..., heads, queries, keys)
    fx_bias_arg bias;                                      // (..., heads, queries, keys)
    fx_floats_arg alibi_slopes_array, sinks_array;         // (heads,)
    fx_integers_arg kv_lengths;                            // over the batch axes
    fx_indices_arg cu_seqlens_q_array, cu_seqlens_k_array; // each packed sequence's first row
    fx_indices_arg block_table;                            // (batch, max_pages)
    fx_number_arg scale;
    fx_number_arg softcap; // 0 for none
    fx_flag_arg causal;    // validation folds it into window_right
    fx_flag_arg return_lse;
    fx_flag_arg return_partial; // unrounded `out`, with `row_max` apart from `lse`
    fx_flag_arg return_dbias;
    fx_number_arg dropout_p;
    fx_seed_arg dropout_seed;
    bool has_scale, has_softcap, has_dropout_seed;

    // Arguments that span several members, or change form.
    int64_t window_left, window_right; // in keys; FX_UNBOUNDED for an open side
    fx_array q_offsets;                // int64, over the batch axes
    int64_t q_offset;                  // used without q_offsets and queries_at_end
    bool queries_at_end;
    bool has_window, has_q_offset;
    bool fast; // precision="fast"

    // Contiguous views of the `_array` members, or NULL.
    const double *alibi_slopes, *sinks;
    const int64_t *cu_seqlens_q, *cu_seqlens_k;
    int64_t packed_sequences;

    // Results.
    fx_array out;     // (..., heads, queries, columns)
    fx_array lse;     // (..., heads, queries)
    fx_array row_max; // float64, with lse's strides. If present, lse is relative to it

    // The backward pass reads `out`, `lse` and `dout`, which have any float types and strides.
    fx_array dout;
    // It adds to these, which start as zeros. Each has its input's shape, and may broadcast as that
    // does. dq, dk and dv have contiguous columns and one type, float32 or float64, which sets the
    // arithmetic. dbias has that type or float64, dsinks is float64, and either may be absent.
    fx_array dq, dk, dv, dbias, dsinks;
} fx_attention_params;

// Limits. The sum of a position, a length and a window side must fit in 64 bits.
#define FX_MAX_HEAD_SIZE 8192
#define FX_MAX_POSITION 0x1000000000000000
#define FX_UNBOUNDED 0x2000000000000000

// `params` has passed fx_validate_attention, and its results overlap no input.
fx_status fx_attention(const fx_attention_params *params);

// The type of the arithmetic, float32 or float64, unless an intermediate needs more.
fx_type fx_get_attention_compute_type(const fx_attention_params *params);

// The same preconditions, for a batch that is not paged and an `out` that is not empty. It returns
// FX_DECLINED if float32 cannot hold an intermediate; then call it again with float64 gradients.
fx_status fx_attention_backward(const fx_attention_params *params);
