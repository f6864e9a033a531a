"""How a model's makers say that it should be sampled."""

import json
from pathlib import Path

from ekiden.core.errors import EkidenError

_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    path = folder / "generation_config.json"
    try:
        config = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise EkidenError(f"Cannot read {path}: {error}") from error
    defaults = {name: config[name] for name in _RANGES if config.get(name) is not None}
    if defaults.get("top_k") == -1:  # another way to keep every token
        defaults["top_k"] = 0
    for name, value in defaults.items():
        least, most = _RANGES[name]
        if type(value) not in ((int,) if name == "top_k" else (int, float)) or not least <= value <= most:
            raise EkidenError(
                f"`{name}` in {path} is {value!r}, but must be a number from {least} to {most}."
            )
    return defaults
