"""Why a request cannot become a prompt."""


class PromptError(Exception):
    """The message is for the client. `param` names the part of the request at fault, where one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(PromptError):
    def __init__(self, tokens: int, max_context: int, *, counted_all: bool = True) -> None:
        super().__init__(
            f"This model's maximum context length is {max_context} tokens, for the prompt and the reply "
            f"together. The prompt has {'' if counted_all else 'more than '}{tokens} tokens."
        )
        self.tokens = tokens
        self.max_context = max_context
