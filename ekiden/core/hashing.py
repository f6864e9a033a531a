"""The one hash chain that names pages, in workers and routers alike.

    seed ── page 0 ── page 1 ── page 2 ── ...        hash = SHA-256(previous hash, the page's tokens)

A hash so names a page's whole prefix, the weights that computed it and the tenant that owns it.
"""

from dataclasses import dataclass, field
from hashlib import sha256

from ekiden.core.request import Tokens
from ekiden.core.runner import ModelIdentity

HASH_BYTES = 32


def hash_seed(identity: ModelIdentity, tenant: str) -> bytes:
    return sha256(repr((identity, tenant)).encode()).digest()


def extend_chain(hashes: list[bytes], seed: bytes, tokens: Tokens, length: int, page_size: int) -> None:
    """Add to `hashes` until they cover `tokens[:length]`. A last page that is part full gets one too."""
    previous = hashes[-1] if hashes else seed
    for start in range(len(hashes) * page_size, length, page_size):
        previous = sha256(previous + tokens[start : min(start + page_size, length)].tobytes()).digest()
        hashes.append(previous)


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
