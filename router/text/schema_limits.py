"""Refuses schemas that would overflow llguidance's stack, which ends the whole process, or that
it would accept and then find no token for.

It recurses over an object's keys, over nesting, and along references. The limits are several times
below what the stack that it is given can take.
"""

from graphlib import CycleError, TopologicalSorter

from ekiden.grammar.compile import GrammarError
from router.text.conversation import Schema
from router.text.schemas import aliases, nested

MAX_DEPTH = 64
MAX_KEYS = 5000
MAX_REFERENCE_LEVELS = 8000


def check_limits(schema: Schema) -> None:
    keys = 0
    depths: dict[str, int] = {}  # of each reference's deepest use; one path follows each once at most
    all_depths = 0
    rebased = False  # then one spelling may lead to several places
    for depth, level in enumerate(nested(schema), start=1):
        if depth > MAX_DEPTH:
            raise GrammarError(f"it nests more than {MAX_DEPTH} levels")
        for node in (each for each in level if isinstance(each, dict)):
            keys += len(_keys(node))
            rebased |= depth > 1 and isinstance(node.get("$id", node.get("id")), str)
            if isinstance(pointer := node.get("$ref"), str):
                if not pointer.startswith("#"):
                    raise GrammarError(f"the `$ref` {pointer[:100]!r} points outside it")
                depths[pointer] = depth
                all_depths += depth
    if keys > MAX_KEYS:
        raise GrammarError(f"it has {keys} properties, over the limit of {MAX_KEYS}")
    if (all_depths if rebased else sum(depths.values())) > MAX_REFERENCE_LEVELS:
        raise GrammarError(f"its references may nest more than {MAX_REFERENCE_LEVELS} levels")
    if not rebased:
        _check_loops([pointer for pointer in depths if pointer == "#" or pointer.startswith("#/")], schema)


def _check_loops(pointers: list[str], schema: Schema) -> None:
    try:
        TopologicalSorter({pointer: set(aliases(pointer, schema)) for pointer in pointers}).prepare()
    except CycleError as error:
        raise GrammarError(f"the `$ref` {error.args[1][0][:100]!r} is defined as itself") from error


def _keys(node: Schema) -> set[str]:
    """The keys of the objects that it describes, or spells out as constants."""
    named = [node.get(keyword) for keyword in ("properties", "patternProperties", "required")]
    constants = (each for level in nested([node.get("const"), node.get("enum")]) for each in level)
    named += [each for each in constants if isinstance(each, dict)]
    return {key for each in named if isinstance(each, dict | list) for key in each if isinstance(key, str)}
