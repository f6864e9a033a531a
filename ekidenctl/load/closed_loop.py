"""A fixed number of live agents. Each waits for its reply, thinks, and asks again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from ekiden.core.errors import EkidenError
from ekidenctl.load.replay import Arrival, Call, ReplaySettings
from ekidenctl.load.script import Conversation, Turn, count_requests
from ekidenctl.load.tokens import Namespace, mix

MAX_IDLE_S = 300.0
MAX_AGENTS = 1_000_000
_NOMINAL_TPOT_S = 0.02  # only spreads the first arrivals


@dataclass(slots=True)
class _Thread:
    """An agent or a subagent, at one turn of one conversation."""

    name: str
    turns: Conversation
    namespace: Namespace
    agent: int | None = None  # None for a subagent, which nothing replaces
    generation: int = 0  # how many conversations the agent has ended
    index: int = 0

    def call(self, id: str, turn: Turn) -> Call:
        return Call(f"{self.name}:{id}", self.name, turn.shape, self.namespace, retries=True)


class ClosedLoop:
    """Every draw is a function of the seed and the agent, so that runs at any load and speed are paired."""

    def __init__(self, conversations: Sequence[Conversation], settings: ReplaySettings) -> None:
        if settings.load % 1 or not 1 <= settings.load <= MAX_AGENTS:
            raise EkidenError(
                f"For this workload, --load counts live clients: a whole number from 1 to {MAX_AGENTS:,}, "
                f"not {settings.load:g}."
            )
        self._settings = settings
        self._deck = [fitted for each in conversations if (fitted := _fit(each, settings))]
        if not self._deck:
            raise settings.nothing_fits()
        self.left_out = sum(map(count_requests, conversations)) - sum(map(count_requests, self._deck))
        Random(mix(settings.seed)).shuffle(self._deck)
        self._waiting: dict[Call, _Thread] = {}
        self._warm_up: list[Call] = []
        firsts = [self._join_midway(agent) for agent in range(int(settings.load))]
        self._firsts = sorted(firsts, key=lambda arrival: arrival.at_s)

    def warm_up(self) -> list[Call]:
        return self._warm_up

    def begin(self) -> list[Arrival]:
        return self._firsts

    def after(self, call: Call, now: float) -> list[Arrival]:
        thread = self._waiting.pop(call)
        following = [
            _Thread(f"{thread.name}.{thread.index}-{number}", turns, thread.namespace)
            for number, turns in enumerate(thread.turns[thread.index].subagents)
        ]
        thread.index += 1
        if thread.index < len(thread.turns):
            following.append(thread)
        elif thread.agent is not None:
            following.append(self._deal(thread.agent, thread.generation + 1))
        return [self._ask(each, now + each.turns[each.index].think_s) for each in following]

    def _deal(self, agent: int, generation: int) -> _Thread:
        """First conversations go round the deck, so that a few agents are a fair sample of it."""
        draw = mix(self._settings.seed, agent, generation) if generation else agent
        name = f"{agent}.{generation}"
        return _Thread(
            name, self._deck[draw % len(self._deck)], self._settings.namespace(name), agent, generation
        )

    def _join_midway(self, agent: int) -> Arrival:
        """Meet the agent at a random moment, which falls in a long pause more often than in a short one."""
        thread = self._deal(agent, 0)
        turns, random = thread.turns, Random(mix(self._settings.seed, agent))
        last = len(turns) * 3 // 4
        starts = range(min(math.ceil(len(turns) / 4), last), last + 1)
        cycles_s = [turns[at].think_s + turns[at - 1].shape.output_tokens * _NOMINAL_TPOT_S for at in starts]
        [(thread.index, cycle_s)] = random.choices(list(zip(starts, cycles_s, strict=True)), cycles_s)
        if thread.index and (history := turns[thread.index - 1].shape).runs:
            self._warm_up.append(thread.call("warm", Turn(replace(history, output_tokens=1))))
        return self._ask(thread, random.uniform(0, cycle_s))

    def _ask(self, thread: _Thread, at_s: float) -> Arrival:
        call = thread.call(str(thread.index), thread.turns[thread.index])
        self._waiting[call] = thread
        return Arrival(at_s, call)


def _fit(conversation: Conversation, settings: ReplaySettings) -> Conversation:
    """A turn that is left out takes its pause and its subagents with it."""
    return tuple(
        Turn(
            shape,
            min(turn.think_s, MAX_IDLE_S),
            tuple(fitted for each in turn.subagents if (fitted := _fit(each, settings))),
        )
        for turn in conversation
        if (shape := settings.fit(turn.shape))
    )
