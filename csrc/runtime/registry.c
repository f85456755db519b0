// Ranks the back ends that this CPU runs, and holds the choice. Built with baseline flags.
#include "registry.h"

#include <stdatomic.h>

#include "cpu.h"

// Defines `compiled_backends`, best first, from the table in CMakeLists.txt.
#include "backends.inc"

static fx_backend supported_backends[FX_LENGTH(compiled_backends)];
static int supported_count;
static atomic_int active_rank;

static void remove_unsupported_rows(fx_attention_row *rows, uint32_t missing_features) {
    fx_attention_row *end = rows;
    for (const fx_attention_row *row = rows; row->kernel; row++)
        if (!(row->required_features & missing_features)) *end++ = *row;
    end->kernel = NULL;
}

__attribute__((constructor)) static void rank_backends(void) {
    const uint32_t missing_features = ~fx_detect_cpu_features();
    for (int i = 0; i < FX_LENGTH(compiled_backends); i++) {
        fx_backend backend = compiled_backends[i];
        if (backend.required_features & missing_features) continue;
        remove_unsupported_rows(backend.attention, missing_features);
        int rank = supported_count++;
        if (rank > 0 && supported_backends[rank - 1].preferred_features & missing_features) {
            supported_backends[rank] = supported_backends[rank - 1];
            supported_backends[rank--].preferred_features = 0;
        }
        supported_backends[rank] = backend;
    }
}

const char *fx_get_backend_name(int rank) {
    return rank < supported_count ? supported_backends[rank].name : NULL;
}
int fx_get_backend(void) { return atomic_load_explicit(&active_rank, memory_order_relaxed); }
void fx_set_backend(int rank) { active_rank = rank; }

const fx_backend *fx_get_active_backend(void) {
    return &supported_backends[atomic_load_explicit(&active_rank, memory_order_relaxed)];
}
