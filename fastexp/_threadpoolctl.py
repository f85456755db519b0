"""Lets threadpoolctl see and limit the pool."""

# Before threadpoolctl 3.2 this is an ImportError too.
from threadpoolctl import LibController, register

from ._runtime import MAX_THREADS, get_num_threads, set_num_threads


class Controller(LibController):  # type: ignore[misc]
    user_api = internal_api = "fastexp"
    filename_prefixes = ("_fastexp",)
    check_symbols = ("fx_set_num_threads",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        # The limit is meant for every library at once, and others take any number.
        set_num_threads(min(max(num_threads, 1), MAX_THREADS))

    def get_version(self) -> str:
        from . import __version__

        return __version__

    def set_additional_attributes(self) -> None:
        """Older versions of threadpoolctl require this method."""


register(Controller)
