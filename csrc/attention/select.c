// Chooses a kernel from the registry.
#include "kernel.h"

const fx_attention_kernel *fx_select_kernel(const fx_backend *backend, const fx_problem *problem,
                                            int64_t row_count, int64_t key_count) {
    // Each back end lists a prefill kernel that supports every sequence of its compute type.
    for (const fx_attention_row *row = backend->attention;; row++)
        if (row->kernel->pass != FX_BACKWARD &&
            row->kernel->compute_type == problem->compute_type &&
            row->kernel->is_supported(problem, row_count, key_count))
            return row->kernel;
}

const fx_attention_kernel *fx_select_backward_kernel(const fx_backend *backend,
                                                     const fx_problem *problem) {
    for (const fx_attention_row *row = backend->attention;; row++)
        if (row->kernel->pass == FX_BACKWARD && row->kernel->compute_type == problem->compute_type)
            return row->kernel;
}
