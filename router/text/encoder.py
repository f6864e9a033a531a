"""Text to tokens, in parts that can be tokenised apart with the same result as together."""

from collections.abc import Iterator, Sequence

from tokenizers import AddedToken, Tokenizer

from ekiden.core.request import Tokens, token_array
from router.text.errors import PromptTooLongError

# Text of more characters a token than this probably does not fit, and is first counted in slices.
_USUAL_CHARS_PER_TOKEN = 6
_SLICE_CHARS = 32_768
_TOKENS_PER_CUT = 64  # far more than cutting a word in two adds


class Encoder:
    def __init__(self, tokenizer: Tokenizer, sample: str) -> None:
        """Parts begin at the special token that the rendered conversation `sample` uses most."""
        self._tokenizer = tokenizer
        added: list[AddedToken] = list(tokenizer.get_added_tokens_decoder().values())
        used = [token.content for token in added if token.content in sample and _stands_alone(token, added)]
        self._divider = max(used, key=lambda token: (sample.count(token), -sample.find(token)), default="")

    def divide(self, text: str) -> list[str]:
        if not self._divider:
            return [text]
        first, *later = text.split(self._divider)
        return [first, *(self._divider + part for part in later)]

    def encode(
        self, parts: Sequence[str], max_context: int, *, before: int = 0, add_bos: bool = False
    ) -> Iterator[Tokens]:
        """Each part's tokens. Stops early if they and the `before` earlier ones cannot fit."""
        count = before
        for batch in _batches(parts):
            if count > max_context:
                raise PromptTooLongError(count, max_context, counted_all=False)
            if len(batch[-1]) > max(_SLICE_CHARS, _USUAL_CHARS_PER_TOKEN * max_context):
                self._count_in_slices(batch[-1], count, max_context)
            # Unlike `encode`, the batch form lets other threads run, and it works out no offsets.
            for encoding in self._tokenizer.encode_batch_fast(batch, add_special_tokens=add_bos):
                count += len(encoding)
                yield token_array(encoding.ids)

    def _count_in_slices(self, text: str, at_least: int, max_context: int) -> None:
        for start in range(0, len(text), _SLICE_CHARS):
            piece = [text[start : start + _SLICE_CHARS]]
            (encoding,) = self._tokenizer.encode_batch_fast(piece, add_special_tokens=False)
            at_least += len(encoding) - _TOKENS_PER_CUT
            if at_least > max_context:
                raise PromptTooLongError(at_least, max_context, counted_all=False)


def _stands_alone(token: AddedToken, added: Sequence[AddedToken]) -> bool:
    """Whether every spelling of it is cut out as this token, whatever comes before.

    A tokenizer cuts out added tokens first, and then treats each stretch between them on its own.
    """
    spelling = token.content
    if not token.special or token.normalized or token.lstrip or token.single_word or spelling[0] not in "<[":
        return False
    endings = (other.content[start:] for other in added for start in range(1, len(other.content)))
    return not any(spelling.startswith(ending) or ending.startswith(spelling) for ending in endings)


def _batches(parts: Sequence[str]) -> Iterator[list[str]]:
    """Only a batch's last part can be long."""
    batch: list[str] = []
    chars = 0
    for part in parts:
        batch.append(part)
        chars += len(part)
        if chars >= _SLICE_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
