"""Calls the ufuncs on an emulated Arm CPU, while the caller computes references at native speed.

Run as a module, this is the emulated server: it responds to pickled calls on its standard streams.
"""

import atexit
import contextlib
import functools
import pickle
import subprocess
import sys
from typing import IO, Any

import numpy as np

import arm_emulator
import fastexp

from .arrays import Array

BACKENDS = "neon", "sve"  # the bf16 back ends share their elementwise kernels


@functools.cache
def _start_server() -> tuple[IO[bytes], IO[bytes]]:
    arm_emulator.prepare()
    process = subprocess.Popen(
        [arm_emulator.PYTHON, "-m", __name__],
        env=arm_emulator.get_environment("sve512"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    atexit.register(process.communicate)
    assert process.stdin and process.stdout
    return process.stdin, process.stdout


def _send_message(message: object, stream: IO[bytes]) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


def evaluate_function(backend: str, name: str, x: Array, result_type: np.dtype[Any]) -> Array:
    requests, responses = _start_server()
    _send_message((backend, name, x, result_type), requests)
    return np.asarray(pickle.load(responses))


def _run_server() -> None:
    fastexp.set_num_threads(1)
    # sys.stdout may be unbuffered, and then a signal could truncate a write.
    with open(sys.stdout.fileno(), "wb") as responses, contextlib.suppress(EOFError):
        while True:
            backend, name, x, result_type = pickle.load(sys.stdin.buffer)
            fastexp.set_backend(backend)
            _send_message(getattr(fastexp, name)(x, out=np.empty(x.shape, result_type)), responses)


if __name__ == "__main__":
    _run_server()
