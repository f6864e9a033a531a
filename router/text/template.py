"""A chat template, rendered as transformers renders it, but quickly enough for every turn of an agent."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from jinja2 import Environment, Template, TemplateError
from jinja2.runtime import LoopContext

from router.text.errors import PromptError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Fields: TypeAlias = dict[str, Any]
"""A message or a tool, as templates read it."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_WRITES_PER_TURN = 256  # about a millisecond's work, after which other threads get the interpreter


class ChatTemplate:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        """Raises `TemplateError`."""
        self._plain = _compile(tokenizer.get_chat_template())
        self._with_tools = _compile(tokenizer.get_chat_template(tools=[]))  # a model may have two
        self._constants = {**tokenizer.special_tokens_map, "documents": None}

    def render(
        self,
        messages: Sequence[Fields],
        tools: Sequence[Fields] = (),
        arguments: Mapping[str, object] = {},
        *,
        open_reply: bool = True,
    ) -> str:
        writes = (self._with_tools if tools else self._plain).generate(
            self._constants,
            messages=messages,
            tools=tools or None,
            add_generation_prompt=open_reply,
            **arguments,
        )
        text: list[str] = []
        try:
            while len(some := list(islice(writes, _WRITES_PER_TURN))) == _WRITES_PER_TURN:
                text += some
                time.sleep(0)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise PromptError(
                f"The model's chat template refused the request: {error}", "messages"
            ) from error
        return "".join(text + some)


def _compile(source: str) -> Template:
    # `apply_chat_template` copies the whole conversation four times before it renders, so only the
    # sandbox is taken from transformers, with the filters and functions that templates expect.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox: Environment = _compile_jinja_template(source).environment.overlay()
    sandbox.getattr = _quick_getattr(sandbox)  # type: ignore[method-assign, assignment]
    return sandbox.from_string(source)


def _quick_getattr(sandbox: Environment) -> Callable[[Any, str], Any]:
    """The sandbox's checks are most of a render's time. This skips them where they always pass."""
    checked, missing = sandbox.getattr, object()
    jinjas_own = (LoopContext, sandbox.globals["namespace"])

    def quick(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else sandbox.undefined(obj=owner, name=name)
        safe = not name.startswith("_") if kind in jinjas_own else kind is str and name in _TEXT_METHODS
        if safe and (value := getattr(owner, name, missing)) is not missing:
            return value
        return checked(owner, name)

    return quick
