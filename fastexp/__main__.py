"""`python -m fastexp` describes this installation."""

from . import __version__, backends, get_backend, get_num_threads
from ._runtime import list_cpu_features

print(f"fastexp {__version__}")
print(f"CPU features: {' '.join(list_cpu_features()) or 'none that fastexp uses'}")
print(f"back end: {get_backend()} (of {', '.join(backends())})")
print(f"threads: {get_num_threads()}")
