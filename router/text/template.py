"""A chat template, rendered as transformers renders it, but quickly enough for every turn of an agent."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from jinja2 import Environment, Template, TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext, Macro

from router.text.errors import PromptError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Fields: TypeAlias = dict[str, Any]
"""A message or a tool, as templates read it."""

_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip"})
_WRITES_PER_TURN = 768  # about a millisecond's work, after which other threads get the interpreter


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
    sandbox.call = _quick_call(sandbox.call)  # type: ignore[attr-defined]
    sandbox.code_generator_class = _KeysInline
    return sandbox.from_string(source)


class _KeysInline(CodeGenerator):
    """Compiles `message.role` to a plain look-up where the name is a key, which saves two calls."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if not isinstance(node.node, nodes.Name) or node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
            return
        owner, key = frame.symbols.ref(node.node.name), repr(node.attr)
        self.write(f"({owner}[{key}] if type({owner}) is dict and {key} in {owner} else ")
        super().visit_Getattr(node, frame)
        self.write(")")


def _quick_call(checked: Callable[..., Any]) -> Callable[..., Any]:
    """A template's own macros need no checks."""

    def quick(context: Context, function: Any, /, *args: Any, _loop_vars: Any = None, **named: Any) -> Any:
        if type(function) is Macro and not named:
            return function(context.eval_ctx, *args)
        return checked(context, function, *args, _loop_vars=_loop_vars, **named)

    return quick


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
