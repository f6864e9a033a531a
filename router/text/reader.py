"""Lets a parser be written as if the whole reply were there: each step waits for the text that it needs.

Every pattern has a bounded length, and one way to match at a place. So little text is ever held, and
the result does not depend on how the reply was split.
"""

from collections.abc import Callable, Generator, Mapping
from typing import Literal, TypeAlias, TypeVar

from regex import Match, Pattern

Kind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]
Piece: TypeAlias = tuple[Kind, str]
"""A `call` holds a tool's name, and the `arguments` after it are pieces of that call's JSON."""

_T = TypeVar("_T")
Steps: TypeAlias = Generator[None, None, _T]
Write: TypeAlias = Callable[[str], object]

SPACE = r"\s{0,64}"


class Reader:
    def __init__(self, spellings: Mapping[int, str]) -> None:
        """`spellings` gives the text of the characters that stand for tags."""
        self._spellings = spellings
        self.text = ""  # not yet taken
        self.ended = False
        self.reasoning = False
        self.pieces: list[Piece] = []

    def spelled(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def emit(self, kind: Kind, text: str) -> None:
        if text := self.spelled(text):
            if kind != "call" and self.pieces and self.pieces[-1][0] == kind:
                text = self.pieces.pop()[1] + text
            self.pieces.append((kind, text))

    def emit_arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def skip(self, chars: int) -> str:
        taken, self.text = self.text[:chars], self.text[chars:]
        return taken

    def rest(self) -> str:
        return self.skip(len(self.text))

    def peek(self, pattern: Pattern[str]) -> Steps[Match[str] | None]:
        """The match at the start of the text, if there is one."""
        match = yield from self._decide(pattern)
        return None if match is None or match.partial else match

    def take(self, pattern: Pattern[str]) -> Steps[Match[str] | None]:
        if match := (yield from self.peek(pattern)):
            self.skip(match.end())
        return match

    def take_markup(self, pattern: Pattern[str]) -> Steps[Match[str] | None]:
        """As `take`, but if the reply ends inside the pattern, that much is dropped."""
        if match := (yield from self._decide(pattern)):
            self.skip(match.end())
        return None if match is None or match.partial else match

    def until(self, pattern: Pattern[str], write: Write) -> Steps[Match[str] | None]:
        """Takes and writes all text before the next match. If the reply ends first, a part match is left."""
        while True:
            # `concurrent` would give up the interpreter lock for each token.
            match = pattern.search(self.text, partial=True, concurrent=False)
            if before := self.skip(match.start() if match else len(self.text)):
                write(before)
            if match and not match.partial:
                return pattern.match(self.text, concurrent=False)
            if self.ended:
                return None
            yield

    def _decide(self, pattern: Pattern[str]) -> Steps[Match[str] | None]:
        while (match := pattern.match(self.text, partial=True, concurrent=False)) and match.partial:
            if self.ended:
                break
            yield
        return match


class Prose:
    """Reasoning or content, without the white space that only sets markup apart."""

    def __init__(self, reader: Reader, kind: Kind) -> None:
        self._reader = reader
        self._kind = kind
        self._space: list[str] = []  # held until it is known what follows
        self._after_markup = False  # with nothing but white space since

    def write(self, text: str) -> None:
        if self._after_markup and not self._space:
            text = text.lstrip("\n")
        if words := text.rstrip():
            self._reader.emit(self._kind, "".join(self._space) + words)
            self._space.clear()
            self._after_markup = False
        if len(words) < len(text):
            self._space.append(text[len(words) :])

    def markup(self) -> None:
        self._space.clear()
        self._after_markup = True

    def release(self) -> None:
        """Takes the reader's text, since no markup follows."""
        self.write(self._reader.rest())
        if not self._after_markup:
            self._reader.emit(self._kind, "".join(self._space))
        self._space.clear()
