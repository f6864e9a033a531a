"""A model's tokenizer and chat template: all that the APIs need of this package."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jinja2 import TemplateError
from llguidance import LLTokenizer
from tokenizers import Tokenizer

from ekiden.core.errors import EkidenError
from ekiden.core.hashing import Chain
from ekiden.core.request import Tokens, token_array
from ekiden.cost.shape import read_shape
from ekiden.grammar.compile import GrammarError, load_vocabulary
from ekiden.models.source import fetch
from ekiden.models.spec import read_stop_tokens
from router.text.chat import Chat
from router.text.control import ControlTokens
from router.text.conversation import Conversation
from router.text.defaults import read_sampling_defaults
from router.text.detokenizer import Detokenizer, token_table
from router.text.encoder import Encoder
from router.text.errors import PromptError, PromptTooLongError
from router.text.reply import ReplyForm, ReplyParser
from router.text.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import TokenizersBackend

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, repr=False)
class Prompt:
    tokens: Tokens
    parser: Callable[[], ReplyParser]  # a new one for each choice
    lasting_tokens: int | None = None  # these four as in `Job`
    chain: Chain = field(default_factory=Chain)
    grammar: str = ""
    settled_tokens: int = 0


class ModelText:
    """Safe to share between threads. Each way to a prompt leaves room for one token of reply."""

    def __init__(
        self, folder: Path, vocab_size: int, stop_tokens: frozenset[int], defaults: Mapping[str, float]
    ) -> None:
        """`folder` holds the tokenizer. Raises `TemplateError` and `EkidenError`."""
        loaded = _load_tokenizer(folder)
        self._bos: str | None = loaded.bos_token
        self._tokenizer: Tokenizer = loaded.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        control = ControlTokens(self._tokenizer)
        self._encoder = Encoder(self._tokenizer, "")
        self._chat = Chat(ChatTemplate(loaded), self._tokenizer, control) if loaded.chat_template else None
        ids = max(vocab_size, max(self._tokenizer.get_vocab().values()) + 1)
        vocabulary = _grammar_vocabulary(folder, ids)
        self._follows_grammars = vocabulary is not None
        self._table = token_table(self._tokenizer, vocabulary, ids)
        # Some tokenizers write a space before a text's first word, and drop it again when they decode.
        word = self._tokenizer.encode(" a", add_special_tokens=False).ids
        self._pads_first_word = (
            self._tokenizer.decode(word) != b"".join(self._table[id_] for id_ in word).decode()
        )
        self.vocab_size = vocab_size
        self.stop_tokens = stop_tokens | ({loaded.eos_token_id} - {None})
        self.sampling_defaults = defaults

    @classmethod
    def load(cls, model: str, tokenizer: str | None) -> Self:
        model_folder = fetch(model, weights=False)
        folder = fetch(tokenizer, weights=False) if tokenizer else model_folder
        name = tokenizer or model
        if not (folder / "tokenizer.json").is_file():
            raise EkidenError(f"{name} has no tokenizer.json. Set `tokenizer` to a model or folder with one.")
        stop_tokens, defaults = read_stop_tokens(model_folder), read_sampling_defaults(model_folder)
        try:
            return cls(folder, read_shape(model_folder).vocab_size, stop_tokens, defaults)
        except TemplateError as error:
            raise EkidenError(f"The chat template of {name} cannot be read: {error}") from error

    def chat_prompt(self, conversation: Conversation, max_context: int, tenant: str = "") -> Prompt:
        if self._chat is None:
            raise PromptError("This model has no chat template. Use /v1/completions.")
        turn, form, grammar = self._chat.prepare(conversation, max_context, tenant)
        if grammar and not self._follows_grammars:
            message = "With this model's tokenizer, no schema, strict tool or tool choice can be enforced."
            raise PromptError(message, "tools" if conversation.reply_schema is None else "response_format")
        if not turn.tokens or len(self._table) > self.vocab_size:  # or no token can be out of range
            self._check(turn.tokens, max_context)
        parser = partial(self._parser, form, opens_text=not conversation.continues_last)
        return Prompt(turn.tokens, parser, turn.lasting_tokens, turn.chain, grammar, turn.settled_tokens)

    def text_prompt(self, text: str, max_context: int) -> Prompt:
        """Here the caller does the template's work, so a control token that it spells is one."""
        add_bos = bool(text) and not (self._bos and text.startswith(self._bos))
        (tokens,) = self._encoder.encode([text], max_context, add_bos=add_bos)
        return self.token_prompt(tokens, max_context)

    def token_prompt(self, ids: Sequence[int], max_context: int) -> Prompt:
        self._check(ids, max_context)
        return Prompt(token_array(ids), partial(self._parser, None, opens_text=False))

    def token_bytes(self, token: int) -> bytes:
        """For log-probabilities, in which special tokens are spelled too."""
        return self._table[token] or (self._tokenizer.id_to_token(token) or "").encode()

    def _check(self, ids: Sequence[int], max_context: int) -> None:
        if not ids:
            raise PromptError("The prompt is empty.")
        if len(ids) >= max_context:
            raise PromptTooLongError(len(ids), max_context)
        for id_ in (min(ids), max(ids)):
            if not 0 <= id_ < self.vocab_size:
                raise PromptError(f"Token id {id_} is outside the vocabulary, 0 to {self.vocab_size - 1}.")

    def _parser(self, form: ReplyForm | None, *, opens_text: bool) -> ReplyParser:
        return ReplyParser(
            Detokenizer(self._table, drop_opening_space=opens_text and self._pads_first_word), form
        )


def _grammar_vocabulary(folder: Path, size: int) -> LLTokenizer | None:
    try:
        return load_vocabulary(folder, size)
    except GrammarError as error:
        log.warning("Requests that need a grammar will be refused: %s", error)
        return None


def _load_tokenizer(folder: Path) -> "TokenizersBackend":
    # Without this, importing transformers announces that torch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # A long prompt takes one core, and leaves the others to the streams.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise EkidenError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    if not isinstance(loaded, TokenizersBackend):
        raise EkidenError(f"The tokenizer in {folder}, {type(loaded).__name__}, is not supported.")
    return loaded
