"""A model's tokenizer and chat template."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias

from jinja2 import TemplateError
from tokenizers import Tokenizer

from ekiden.core.errors import EkidenError
from ekiden.core.request import Tokens, token_array
from ekiden.cost.shape import read_shape
from ekiden.models.source import fetch
from ekiden.models.spec import read_stop_tokens
from router.text.control import ControlTokens
from router.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Message: TypeAlias = Mapping[str, str]
"""As chat templates read it: `role`, `content`, and perhaps `name` and `reasoning_content`."""

# Text of more characters a token than this probably does not fit, and is first counted in slices.
_USUAL_CHARS_PER_TOKEN = 6
_SLICE_CHARS = 32_768
_TOKENS_PER_CUT = 64  # far more than cutting a word in two adds


class PromptError(Exception):
    """The model cannot be given this prompt. The message is for the client."""


class PromptTooLongError(PromptError):
    def __init__(self, length: str, max_context: int) -> None:
        super().__init__(
            f"This model's maximum context length is {max_context} tokens, for the prompt and the reply "
            f"together. The prompt has {length} tokens."
        )


class ModelText:
    """Safe to share between threads. Each way to a prompt leaves room for one token of reply."""

    def __init__(self, tokenizer: "TokenizersBackend", vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._templates = tokenizer
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._control = ControlTokens(self._tokenizer)
        added = self._tokenizer.get_added_tokens_decoder()
        padding = range(max(self._tokenizer.get_vocab().values()) + 1, vocab_size)  # ids with no token
        self._silent = frozenset(padding) | {id_ for id_, token in added.items() if token.special}
        self._word = self._tokenizer.encode("a", add_special_tokens=False).ids
        self.vocab_size = vocab_size
        self.stop_tokens = stop_tokens | ({tokenizer.eos_token_id} - {None})

    @classmethod
    def load(cls, model: str, tokenizer: str | None) -> Self:
        # Without this, importing transformers announces that torch is missing.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        from transformers import AutoTokenizer, TokenizersBackend

        model_folder = fetch(model, weights=False)
        folder = fetch(tokenizer, weights=False) if tokenizer else model_folder
        name = tokenizer or model
        if not (folder / "tokenizer.json").is_file():
            raise EkidenError(f"{name} has no tokenizer.json. Set `tokenizer` to a model or folder with one.")
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise EkidenError(f"The tokenizer of {name} cannot be loaded: {error}") from error
        if not isinstance(loaded, TokenizersBackend):
            raise EkidenError(f"The tokenizer of {name}, {type(loaded).__name__}, is not supported.")
        return cls(loaded, read_shape(model_folder).vocab_size, read_stop_tokens(model_folder))

    def chat_prompt(self, messages: Sequence[Message], max_context: int) -> Tokens:
        if self._templates.chat_template is None:
            raise PromptError("This model has no chat template. Use /v1/completions.")
        escaped = [self._escape(message) for message in messages]
        try:
            text = self._templates.apply_chat_template(escaped, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise PromptError(f"The model's chat template refused the messages: {error}") from error
        assert isinstance(text, str)
        return self._encode(text, max_context, add_bos=False)  # the template writes its own

    def text_prompt(self, text: str, max_context: int) -> Tokens:
        """Here the caller does the template's work, so a control token that it spells is one."""
        bos = self._templates.bos_token
        return self._encode(text, max_context, add_bos=bool(text) and not (bos and text.startswith(bos)))

    def token_prompt(self, ids: Sequence[int], max_context: int) -> Tokens:
        if not ids:
            raise PromptError("The prompt is empty.")
        if len(ids) >= max_context:
            raise PromptTooLongError(str(len(ids)), max_context)
        for id_ in (min(ids), max(ids)):
            if not 0 <= id_ < self.vocab_size:
                raise PromptError(f"Token id {id_} is outside the vocabulary, 0 to {self.vocab_size - 1}.")
        return token_array(ids)

    def detokenizer(self, *, continues_text: bool) -> Detokenizer:
        """Some tokenizers drop the space that opens a text, which a continuation needs."""
        return Detokenizer(self._tokenizer, self._silent, self._word if continues_text else ())

    def _escape(self, message: Message) -> dict[str, str]:
        from_model = message["role"] == "assistant"
        return {key: self._control.escape(text, from_model=from_model) for key, text in message.items()}

    def _encode(self, text: str, max_context: int, *, add_bos: bool) -> Tokens:
        if len(text) > max(_SLICE_CHARS, _USUAL_CHARS_PER_TOKEN * max_context):
            at_least = 0
            for start in range(0, len(text), _SLICE_CHARS):
                at_least += len(self._ids(text[start : start + _SLICE_CHARS], False)) - _TOKENS_PER_CUT
                if at_least > max_context:
                    raise PromptTooLongError(f"more than {at_least}", max_context)
        return self.token_prompt(self._ids(text, add_bos), max_context)

    def _ids(self, text: str, add_bos: bool) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run, and it works out no offsets.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids
        return ids
