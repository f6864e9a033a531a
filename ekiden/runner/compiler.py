"""Compiling ahead of time: the persistent cache, progress, and a count that proves it ends."""

from collections.abc import Callable
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled, Lowered

from ekiden.core.errors import EkidenError

# JAX reports this for a program that it loads from the persistent cache, too.
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# With a limit, JAX also locks the folder, which workers that start together need.
_CACHE_BYTES = 8 << 30

_compilations = 0


def _count(event: str, duration_secs: float, **_: str | int) -> None:
    global _compilations
    _compilations += event == _COMPILE_EVENT


jax.monitoring.register_event_duration_secs_listener(_count)


def count_compilations() -> int:
    """Every program that this process has compiled or loaded, whoever asked for it."""
    return _compilations


def use_cache(folder: str | None) -> None:
    if folder is not None:
        path = Path(folder).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EkidenError(f"Cannot keep the compile cache in {path}: {error}") from error
        folder = str(path)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


class Compiler:
    def __init__(self, programs: int, progress: Callable[[str], None]) -> None:
        self._programs, self._done = programs, 0
        self._progress = progress

    def expect(self, more: int) -> None:
        self._programs += more

    def compile(self, lowered: Lowered) -> Compiled:
        compiled = lowered.compile()
        self._done += 1
        self._progress(f"compiled {self._done} of {self._programs} programs")
        return compiled
