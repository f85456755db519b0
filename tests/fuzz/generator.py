"""Draws the sizes, values, layouts and invalid arguments of the fuzzer's cases."""

import math
import random
import re

import ml_dtypes
import numpy as np

from support.arrays import TYPES
from support.layouts import LAYOUTS, copy_to_guard_page

INVALID_VALUES = [
    *(None, True, -1, 0, 3, 2**31, -(2**63), 2**64, 0.5, math.nan, math.inf, 1j, "end", "", b"x"),
    *([], [[]], [1, [2]], [0, 0], (1, -1), (None, None), {}, object(), ..., range(2)),
    *(np.zeros((2, 0, 3)), np.ones((1, 1), bool), np.int8([-1]), np.uint64([2**63])),
    *(np.ones(2, "U1"), np.ones(2, "m8[s]"), np.ones(2, "f4,f4"), np.ones(2, np.longdouble)),
    np.ones(2, ml_dtypes.float8_e5m2),
]


class CaseGenerator(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.rng = np.random.default_rng(seed)

    def draw_bool(self, probability):
        return self.random() < probability

    def draw_size(self, limit):
        """Log-uniform from 1 to `limit`."""
        return int((limit + 1) ** self.random())

    def draw_shape(self, limit):
        """Up to four axes and about `limit` elements. Some shapes are empty or scalar."""
        sizes = []
        for _ in range(self.randint(1, 4)):
            sizes.append(self.draw_size(limit // math.prod(sizes)))
        self.shuffle(sizes)
        return (*sizes, 0) if self.draw_bool(0.01) else () if self.draw_bool(0.01) else tuple(sizes)

    def draw_dtype(self):
        return np.dtype(self.choice(TYPES))

    def draw_values(self, shape, dtype, scale):
        with np.errstate(over="ignore"):
            return np.asarray(self.rng.standard_normal(shape) * scale).astype(dtype)

    def insert_special_values(self, x, special_values):
        for _ in range(self.draw_size(4) if x.size else 0):
            x.flat[self.randrange(x.size)] = self.choice(special_values)

    def broadcast_randomly(self, x):
        """Sometimes broadcasts the first entry of one axis."""
        if not x.ndim or self.draw_bool(0.93):
            return x
        return np.broadcast_to(x[(slice(None),) * self.randrange(x.ndim) + (slice(1),)], x.shape)

    def draw_layout(self, x):
        """The same values, possibly in another layout. A non-array is returned unchanged."""
        if not isinstance(x, np.ndarray) or not x.flags.writeable or self.draw_bool(0.5):
            return x
        order = self.sample(range(x.ndim), x.ndim)
        copy = x.transpose(order)
        if self.draw_bool(0.15):
            copy = copy_to_guard_page(copy, self.choice(["start", "end"]))
        else:
            copy = self.choice([np.copy, *LAYOUTS.values()])(copy.copy())
        return copy.transpose([order.index(axis) for axis in range(x.ndim)])

    def draw_out(self, shape, dtype):
        """An `out`, and a check that the bytes between its rows are untouched."""
        if not shape or self.draw_bool(0.5):
            return self.draw_layout(np.zeros(shape, dtype)), lambda: True
        padded = np.full((*shape[:-1], shape[-1] + 2), 7, dtype)
        return padded[..., 1:-1], lambda: (padded[..., [0, -1]] == 7).all()

    def corrupt_argument(self, function, arguments):
        """Calls `function` with one argument reshaped or replaced from INVALID_VALUES.

        Returns the result, or None after an error that names an argument and leaves `out` intact.
        """
        name = self.choice(sorted(arguments))
        valid = arguments[name]
        if isinstance(valid, np.ndarray) and valid.ndim and self.draw_bool(0.5):
            axis = self.randrange(valid.ndim)
            invalid = self.choice(
                [valid[None], valid.repeat(2, axis), valid.sum(axis), valid[..., 1:]]
            )
        else:
            invalid = self.choice(INVALID_VALUES)
        arguments[name] = invalid.copy() if isinstance(invalid, np.ndarray) else invalid
        out = arguments.get("out")
        original_bytes = out.tobytes() if isinstance(out, np.ndarray) else None
        try:
            return function(**arguments)
        except (TypeError, ValueError) as error:
            # A change of shape may be reported against any argument that it conflicts with.
            names = arguments if name in ("q", "k", "v", "x") else [name]
            assert set(names) & set(re.findall(r"\w+", str(error))), (name, invalid, error)
            assert original_bytes is None or out.tobytes() == original_bytes
            return None
