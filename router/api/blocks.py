"""For the APIs whose reply is a list of blocks, each of which a stream opens, grows and closes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from router.api.body import JsonObject
from router.api.choice import Delta
from router.text.conversation import parse_arguments


@dataclass(slots=True, repr=False)
class Block:
    index: int
    kind: str  # as of its pieces: reasoning, content or arguments
    tool: str = ""  # whose arguments they are
    texts: list[str] = field(default_factory=list)
    is_cut: bool = False  # by the limit of tokens

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def arguments(self) -> JsonObject:
        """Half a call passes for an object only in a reply that says that it was cut."""
        return parse_arguments(self.text, may_be_cut=self.is_cut)


class BlockWriter(ABC):
    """For one choice. A reply of nothing gets one empty block, since clients reach for the first."""

    def __init__(self) -> None:
        self._block: Block | None = None
        self._ending = Delta(0, [])

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    def event(self, delta: Delta) -> bytes:
        events = b""
        for kind, text in delta.pieces:
            block = self._block
            if kind == "call":
                events += self._begin("arguments", text)[1]
                continue
            if block is None or block.kind != kind:
                block, opening = self._begin(kind)
                events += opening
            block.texts.append(text)
            events += self._grow(block, text)
        if delta.finish:
            self._ending = delta
            block, opening = (self._block, b"") if self._block else self._begin("content")
            block.is_cut = delta.finish == "length"
            events += opening + self._close(block)
        return events

    def _begin(self, kind: str, tool: str = "") -> tuple[Block, bytes]:
        last = self._block
        closing = self._close(last) if last else b""
        self._block = block = Block(last.index + 1 if last else 0, kind, tool)
        return block, closing + self._open(block)
