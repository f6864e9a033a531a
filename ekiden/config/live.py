"""A config file that may be edited while the cluster runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from copy import copy
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from ekiden.config.fields import Section
from ekiden.config.load import parse_config, read_file
from ekiden.config.schema import Config
from ekiden.config.topology import plan_groups
from ekiden.core.errors import EkidenError
from ekiden.core.settings import ROLES

log = logging.getLogger(__name__)

_COUNT_KEYS = {f"{role}.{key}" for role in ROLES for key in ("workers", "min_workers", "max_workers")}
LIVE_KEYS = {*_COUNT_KEYS, "autoscale", "slo", "classes", "tenants", "max_queue", "api_keys", "admin_key"}

# A file is believed once it has been left alone for a while: longer if it looks cut short.
_PERIOD_S = 0.25
_SETTLE_S = 1
_SETTLE_IF_CUT_S = 5


class _Sight(NamedTuple):
    """A file at one moment."""

    data: bytes
    modified_ns: int
    error: str = ""

    def read(self) -> bytes:
        if self.error:
            raise EkidenError(self.error)
        return self.data


class LiveConfig:
    """The config and its secrets file are read afresh by path, so a rename or a symlink swap is an edit."""

    def __init__(self, path: Path | None, **options: object) -> None:
        self._path = path and path.absolute()
        self._options = options
        self._judged: dict[Path, _Sight] = {}
        self.current = parse_config(
            self._path, options, lambda file: self._judged.setdefault(file, _look(file)).read()
        )
        self.problem = ""  # why the file's present text is not in force

    def with_options(self, **options: object) -> "LiveConfig":
        """The same files and the same config in force, but for these keys."""
        other = copy(self)
        other._options = self._options | options
        other.current = self.current.model_copy(update=options)
        return other

    async def changes(self) -> AsyncIterator[Config]:
        """Each good edit. After a bad one, the last good config stays."""
        known = self.current
        while True:
            await asyncio.sleep(_PERIOD_S)
            await self.catch_up()
            if self.current is not known:
                known = self.current
                yield known

    async def catch_up(self) -> None:
        """If the files have changed, wait until they settle, and then accept or refuse them."""
        seen, since_s = None, 0.0
        while (sights := await asyncio.to_thread(self._look_at_all)) != self._judged:
            if sights != seen:
                seen, since_s = sights, monotonic()
            cut = any(
                self._looks_cut_short(sight.data, self._judged[file].data) for file, sight in sights.items()
            )
            if monotonic() - since_s >= (_SETTLE_IF_CUT_S if cut else _SETTLE_S):
                await self._judge(sights)
                return
            await asyncio.sleep(_PERIOD_S)

    def _looks_cut_short(self, data: bytes, before: bytes) -> bool:
        """It stops in the middle of a line, or it is only the start of the text in force."""
        return data != before and (not data.endswith(b"\n") or (before.startswith(data) and not self.problem))

    def _look_at_all(self) -> dict[Path, _Sight]:
        return {file: _look(file) for file in self._judged}

    async def _judge(self, sights: dict[Path, _Sight]) -> None:
        try:
            config = await asyncio.to_thread(self._parse, sights)
        except EkidenError as error:
            if self.problem != str(error):
                log.error("The config's edit is ignored, and the last good config stays in force: %s", error)
            self.problem = str(error)
        else:
            if changed := list(_differences(self.current, config)):
                log.info("The config's edit is in force: %s", ", ".join(changed))
                self.current = config
            elif self.problem:
                log.info("The config is good again")
            self.problem = ""
        self._judged = sights

    def _parse(self, sights: dict[Path, _Sight]) -> Config:
        def read(file: Path) -> bytes:
            if file not in sights:
                raise EkidenError("a change to secrets_file needs a restart")
            if not (data := sights[file].read()).strip():
                raise EkidenError(f"{file} is empty")
            return data

        config = parse_config(self._path, self._options, read)
        _check_edit(self.current, config)
        return config


def _look(file: Path) -> _Sight:
    try:
        return _Sight(read_file(file), file.stat().st_mtime_ns)
    except (EkidenError, OSError) as error:
        return _Sight(b"", 0, str(error))


def _check_edit(old: Config, new: Config) -> None:
    changed = list(_differences(old, new))
    if fixed := [key for key in changed if not {key, key.partition(".")[0]} & LIVE_KEYS]:
        raise EkidenError(f"a change to {', '.join(fixed)} needs a restart")
    for key in ("api_keys", "admin_key"):  # a file that was cut short must not open the door
        if getattr(old, key) and not getattr(new, key):
            raise EkidenError(f"going without {key} needs a restart")
    if _COUNT_KEYS.intersection(changed):
        plan_groups(new)


def _differences(old: Section, new: Section, prefix: str = "") -> Iterator[str]:
    for key in type(new).model_fields:
        before, after = getattr(old, key), getattr(new, key)
        if isinstance(before, Section) and isinstance(after, Section):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield prefix + key
