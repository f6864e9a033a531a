"""The text of a trace's files, from a file, a folder or a tar archive. Nothing is extracted."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

from ekiden.core.errors import EkidenError

MAX_FILE_BYTES = 512 << 20
MAX_TOTAL_BYTES = 4 << 30
MAX_FILES = 100_000

_TRACE_SUFFIXES = (".json", ".jsonl", ".csv")
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class _Budget:
    """Sizes are checked before any bytes are read, since a small archive can unpack to any size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = self._bytes = 0

    def spend(self, name: str, size_bytes: int) -> None:
        self._files += 1
        self._bytes += size_bytes
        _check_size(name, size_bytes)
        if self._files > MAX_FILES or self._bytes > MAX_TOTAL_BYTES:
            limits = f"{MAX_FILES:,} files or {MAX_TOTAL_BYTES >> 30} GiB"
            raise EkidenError(f"{self._path} is over the limit of {limits} for a trace.")


def read_texts(path: Path) -> Iterator[tuple[str, str]]:
    """Each file's name, as messages give it, and its text. One file is in memory at a time."""
    budget = _Budget(path)
    try:
        for file in _files_in(path) if path.is_dir() else [path]:
            if file.name.lower().endswith(_ARCHIVE_SUFFIXES):
                yield from _read_archive(file, budget)
            else:
                budget.spend(str(file), file.stat().st_size)
                with file.open("rb") as stream:
                    yield _read(str(file), stream)
    except OSError as error:
        raise EkidenError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None


def _files_in(folder: Path) -> Iterator[Path]:
    suffixes = _TRACE_SUFFIXES + _ARCHIVE_SUFFIXES
    return (
        file for file in folder.rglob("*") if _wanted(file.relative_to(folder), suffixes) and file.is_file()
    )


def _wanted(name: PurePath, suffixes: tuple[str, ...]) -> bool:
    return name.name.lower().endswith(suffixes) and not any(part.startswith(".") for part in name.parts)


def _read_archive(path: Path, budget: _Budget) -> Iterator[tuple[str, str]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = f"{path}/{member.name}"
                budget.spend(name, member.size)
                wanted = member.isfile() and _wanted(PurePath(member.name), _TRACE_SUFFIXES)
                if wanted and (stream := archive.extractfile(member)):
                    yield _read(name, stream)
    except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error):
        raise EkidenError(f"{path} is not a tar archive, or is damaged or cut short.") from None


def _check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise EkidenError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a trace's file.")


def _read(name: str, stream: IO[bytes]) -> tuple[str, str]:
    data = stream.read(MAX_FILE_BYTES + 1)
    _check_size(name, len(data))  # a pipe has no size to check beforehand
    try:
        return name, data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise EkidenError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
