"""Comparing notes with the runtime's other hosts during start-up."""

from collections.abc import Iterable

import jax
from jax._src import distributed  # JAX has no public way to use its own store

from ekiden.core.errors import EkidenError

_SHARE_TIMEOUT_MS = 24 * 3600 * 1000  # another host may be loading weights, and if it dies we are told


def share(topic: str, value: str = "", hosts: Iterable[int] | None = None) -> list[str]:
    """What each host has to say on a topic. It waits for them all, so it is also a barrier."""
    store = distributed.global_state.client
    assert store is not None
    store.key_value_set(f"ekiden/{topic}/{jax.process_index()}", f"={value}")
    return [
        store.blocking_key_value_get(f"ekiden/{topic}/{host}", _SHARE_TIMEOUT_MS)[1:]
        for host in hosts or range(jax.process_count())
    ]


def require_same(what: str, facts: dict[str, object], hosts: Iterable[int] | None = None) -> None:
    """Hosts that differ would run different programs, and hang or give wrong tokens."""
    told = share(what, "\n".join(f"{name} = {value!r}" for name, value in facts.items()), hosts)
    for other in told[1:]:
        for one, another in zip(told[0].splitlines(), other.splitlines(), strict=False):
            if one != another:
                raise EkidenError(f"The hosts disagree on {what}: one has {one}, and another {another}.")
