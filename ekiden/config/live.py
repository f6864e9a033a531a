"""A config file that may be edited while the cluster runs."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from ekiden.config.load import load_config
from ekiden.config.schema import Config
from ekiden.core.errors import EkidenError

log = logging.getLogger(__name__)

_PERIOD_S = 0.5


class LiveConfig:
    """The file is read afresh by its path, so it may be replaced by a rename or a symlink swap."""

    def __init__(self, path: Path | None, **options: object) -> None:
        self._path = path and path.absolute()
        self._options = options
        self.current = load_config(path, **options)
        self.problem = ""  # why the file's present text is not in force

    async def changes(self) -> AsyncIterator[Config]:
        """Each good edit. After a bad one, the last good config stays."""
        while True:
            await asyncio.sleep(_PERIOD_S)
            try:
                config, self.problem = load_config(self._path, **self._options), ""
            except EkidenError as error:
                if self.problem != str(error):
                    log.error("The config's edit is ignored: %s", error)
                self.problem = str(error)
                continue
            if config != self.current:
                self.current = config
                yield config
