"""Reading parts of tensors from a folder of safetensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ekiden.core.errors import EkidenError
from ekiden.models.source import listed_shards

_FLOAT_TYPES = ("F32", "F16", "BF16")


class Checkpoint:
    """A file is mapped only while it is read, so none of it stays in the resident set."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._types: dict[str, tuple[str, tuple[int, ...]]] = {}
        for path in _weight_files(folder):
            with _open(path) as file:
                for name in file.offset_keys():
                    tensor = file.get_slice(name)
                    self._files[name] = path
                    self._types[name] = tensor.get_dtype(), tuple(tensor.get_shape())

    @property
    def is_bfloat16(self) -> bool:
        return all(dtype == "BF16" for dtype, shape in self._types.values() if len(shape) > 1)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._files:
            raise EkidenError(f"The checkpoint in {self._folder} lacks the tensor {name}.")
        dtype, found = self._types[name]
        if found != shape:
            raise EkidenError(
                f"The tensor {name} in {self._files[name]} has the shape {list(found)}, "
                f"but config.json implies {list(shape)}."
            )
        if dtype not in _FLOAT_TYPES:
            raise EkidenError(
                f"The tensor {name} in {self._files[name]} is {dtype}. "
                f"Ekiden reads {', '.join(_FLOAT_TYPES)}."
            )

    def read(self, name: str, boxes: Sequence[Sequence[range]]) -> list[NDArray[Any]]:
        """Copy out some boxes of a tensor, each given by a range for each leading axis."""
        with _open(self._files[name]) as file:
            tensor = file.get_slice(name)
            return [tensor[tuple(slice(side.start, side.stop) for side in box)] for box in boxes]


def _weight_files(folder: Path) -> list[Path]:
    if (shards := listed_shards(folder)) is not None:
        return [folder / name for name in shards]
    single = folder / "model.safetensors"
    return [single] if single.is_file() else sorted(folder.glob("*.safetensors"))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise EkidenError(f"Cannot read {path}: {error}") from error
