// PyTorch's fexp_u20 has no Python entry, but its wheel ships the header.
#include <ATen/cpu/vec/vec.h>

extern "C" void torch_fexp_u20(const float *x, float *out, long count) {
    using Vector = at::vec::Vectorized<float>;
    long i = 0;
#pragma GCC unroll 4
    for (; i + Vector::size() <= count; i += Vector::size())
        Vector::loadu(x + i).fexp_u20().store(out + i);
    if (i < count) Vector::loadu(x + i, count - i).fexp_u20().store(out + i, count - i);
}
