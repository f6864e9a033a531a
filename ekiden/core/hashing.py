"""The one hash chain that names pages, in workers and routers alike.

    seed ── page 0 ── page 1 ── page 2 ── ...        hash = SHA-256(previous hash, the page's tokens)

A hash so names a page's whole prefix, the weights that computed it and the tenant that owns it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from ekiden.core.request import Tokens
from ekiden.core.runner import ModelIdentity

HASH_BYTES = 32
_KEPT_BYTES = 24  # of a page's hash, in the names of the snapshot that follows it


def hash_seed(identity: ModelIdentity, tenant: str) -> bytes:
    return sha256(repr((identity, tenant)).encode()).digest()


def extend_chain(hashes: list[bytes], seed: bytes, tokens: Tokens, length: int, page_size: int) -> None:
    """Add to `hashes` until they cover `tokens[:length]`. A last page that is part full gets one too."""
    previous = hashes[-1] if hashes else seed
    for start in range(len(hashes) * page_size, length, page_size):
        previous = sha256(previous + tokens[start : min(start + page_size, length)].tobytes()).digest()
        hashes.append(previous)


def shared_pages(one: Sequence[bytes], other: Sequence[bytes], known: int = 0) -> int:
    """At least `known`. Hashes are chained, so two prompts agree up to the last page that they agree on."""
    pages = range(min(len(one), len(other)))
    if known not in pages or one[known] != other[known]:
        return known
    return bisect_left(pages, True, known, key=lambda page: one[page] != other[page])


def snapshot_names(boundary: bytes, pages: int) -> list[bytes]:
    """Of the pages that hold the recurrent state after the page whose hash is `boundary`."""
    return [boundary[:_KEPT_BYTES] + page.to_bytes(HASH_BYTES - _KEPT_BYTES) for page in range(pages)]


def deepest_snapshot(hashes: Sequence[bytes], snapshot_pages: int, holds: Callable[[bytes], bool]) -> int:
    """How many of these pages lead up to the last whole snapshot that a cache `holds`."""
    first_page = bytes(HASH_BYTES - _KEPT_BYTES)
    for pages in range(len(hashes), 0, -1):
        boundary = hashes[pages - 1]
        if holds(boundary[:_KEPT_BYTES] + first_page) and all(
            map(holds, snapshot_names(boundary, snapshot_pages))
        ):
            return pages
    return 0


@dataclass(slots=True)
class Chain:
    """The hashes of a prompt's whole pages, once they have been needed. A later turn starts from them."""

    seed: bytes = b""
    page_size: int = 1
    hashes: list[bytes] = field(default_factory=list)

    def cut(self, tokens: int) -> "Chain":
        """A copy, for a prompt that begins with the same `tokens` tokens."""
        return Chain(self.seed, self.page_size, self.hashes[: tokens // self.page_size])

    def of(self, prompt: Tokens, seed: bytes, page_size: int) -> list[bytes]:
        if (seed, page_size) != (self.seed, self.page_size):
            self.hashes = []
            self.seed, self.page_size = seed, page_size
        extend_chain(self.hashes, seed, prompt, len(prompt) - len(prompt) % page_size, page_size)
        return self.hashes[:]
