"""The built-in workloads. Each is a fixed set of conversations, as a trace is."""

import math
from random import Random

from ekidenctl.load.script import Conversation, Run, Shape, Turn

_CONVERSATIONS = 1000


def fixed_lengths(prompt_tokens: int, output_tokens: int) -> list[Conversation]:
    """Single requests of 80 to 100% of these lengths, which share nothing."""
    random = Random(0)

    def near(tokens: int) -> int:
        return random.randint(math.ceil(0.8 * tokens), tokens)

    return [(Turn(Shape(near(prompt_tokens), near(output_tokens))),) for _ in range(_CONVERSATIONS)]


def coding_agents() -> list[Conversation]:
    """The constants are fitted to recorded coding agents. docs/performance.md compares the two."""
    random = Random(0)
    return [_coding_agent(random) for _ in range(_CONVERSATIONS)]


def _coding_agent(random: Random) -> Conversation:
    def draw(median: float, spread: float, most: float) -> int:
        return math.ceil(min(most, median * math.exp(random.normalvariate(0, spread))))

    resumed = random.random() < 0.48  # and so opens with a long history
    length = draw(120_000, 0.45, 230_000) if resumed else draw(20_000, 0.3, 60_000)
    system_tokens = min(length, 15_000)
    runs = [Run(length, 0)]
    turns: list[Turn] = []
    for number in range(1, 3 + draw(38, 0.95, 400)):
        waits_for_person = random.random() < 0.22  # otherwise for a tool
        think_s = draw(150, 1.2, 3600) if waits_for_person else draw(8, 0.8, 3600)
        turns.append(Turn(Shape(length, draw(220, 1.15, 16_000), tuple(runs)), think_s if turns else 0))
        kept = length
        if length > random.uniform(160_000, 1_000_000) or length > 235_000:  # the history is summarised
            kept, length = system_tokens, system_tokens + draw(25_000, 0.5, 80_000)
        else:
            if random.random() < 0.022:  # something early in the history is rewritten
                kept = random.randint(system_tokens, length)
            length += 100 + draw(560, 1.4, 20_000)
        if kept < runs[-1].end:
            cut = next(index for index, run in enumerate(runs) if run.end >= kept)
            runs[cut:] = [Run(kept, runs[cut].key), Run(length, number)]
        else:
            runs[-1] = Run(length, runs[-1].key)
    return tuple(turns)
