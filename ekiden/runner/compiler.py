"""Compiling ahead of time: the persistent cache, progress, and a count that proves it ends."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVarTuple

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled, Lowered

from ekiden.core.errors import EkidenError

Sizes = TypeVarTuple("Sizes")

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
    """Compiles each program once, and reports how many of those expected are done."""

    def __init__(self, expected: int, progress: Callable[[str], None]) -> None:
        self._expected = expected
        self._progress = progress
        self._done: dict[Hashable, Compiled] = {}

    def expect(self, more: int) -> None:
        self._expected += more

    def compile(self, lower: Callable[[*Sizes], Lowered], *sizes: *Sizes) -> Compiled:
        if (lower, sizes) not in self._done:
            self._done[lower, sizes] = lower(*sizes).compile()
            self._progress(f"compiled {len(self._done)} of {self._expected} programs")
        return self._done[lower, sizes]


def working_bytes(program: Compiled) -> int:
    """Temporaries, and outputs twice over: the next step is launched while the last one runs."""
    memory = program.memory_analysis()
    assert memory is not None
    return int(memory.temp_size_in_bytes + 2 * (memory.output_size_in_bytes - memory.alias_size_in_bytes))
