"""Messages, for the APIs that send the pieces of one assistant's turn apart."""

from typing import Literal

from router.text.conversation import Message, ToolCall


class Transcript:
    """All that the assistant does between others' messages becomes one message, as the model wrote it."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self.reasoning: list[str] = []
        self.said: list[str] = []
        self.calls: list[ToolCall] = []

    def add(self, role: Literal["system", "user", "tool"], content: str, answers: str = "") -> None:
        self._end_turn()
        self._messages.append(Message(role, content, tool_call_id=answers))

    def messages(self) -> list[Message]:
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        if self.reasoning or self.said or self.calls:
            content, reasoning = "\n".join(self.said), "\n".join(self.reasoning)
            self._messages.append(Message("assistant", content, "", reasoning, self.calls or ()))
            self.reasoning, self.said, self.calls = [], [], []
