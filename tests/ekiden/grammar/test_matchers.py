import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from ekiden.core.request import Pace, Request, Sampling, token_array
from ekiden.grammar import matchers as module
from ekiden.grammar.compile import GrammarError, check_grammar, with_json_options
from ekiden.grammar.matchers import Matchers, Reply
from tests.support.text import SMOLLM2, encode, smollm2_reference

VOCAB = 49_152 + 40  # padded, as Qwen's is
STOP = 2  # not the token that llguidance takes for the end
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "sizes": {"type": "array", "items": {"enum": [1, 22]}, "maxItems": 3},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def matchers():
    return Matchers(SMOLLM2, VOCAB)


def json_grammar(schema=SCHEMA):
    return LLMatcher.grammar_from_json_schema(with_json_options(schema))


def start(matchers, grammar, generated=(), stop_tokens=(STOP,), tenant=b""):
    tokens, pace = token_array([1, 500, *generated]), Pace(generated=len(generated))
    request = Request(
        "id", tokens, 999, Sampling(), frozenset(stop_tokens), tenant, pace=pace, grammar=grammar
    )
    return matchers.start(request).result()


def tokens_of(mask):
    assert len(mask) == 4 * -(-VOCAB // 32)
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def allowed(matchers, matcher, generated):
    return tokens_of(matchers.masks([Reply(matcher, token_array(generated))])[0])


def test_random_walks_are_valid_and_can_move_at_any_point(matchers):
    rng = random.Random(0)
    for _ in range(10):
        matcher, reply = start(matchers, json_grammar()), []
        while reply[-1:] != [STOP]:
            tokens = allowed(matchers, matcher, reply)
            moved = start(matchers, json_grammar(), reply[: rng.randint(0, len(reply))])
            assert allowed(matchers, moved, reply) == tokens
            assert STOP not in tokens or tokens == [STOP]
            reply.append(rng.choice(tokens))
        jsonschema.validate(json.loads(smollm2_reference().decode(reply[:-1])), SCHEMA)


def test_each_draw_among_guesses_has_its_own_mask_and_none_leaves_a_trace(matchers):
    rng, empty = random.Random(1), bytes(4 * -(-VOCAB // 32))

    def fresh(reply):
        return matchers.masks([Reply(start(matchers, json_grammar()), token_array(reply))])[0]

    for _ in range(8):
        matcher, reply = start(matchers, json_grammar()), []
        while reply[-1:] != [STOP]:
            guesses, expected = [], [fresh(reply)]
            for _ in range(rng.randint(0, 6)):
                tokens = tokens_of(expected[-1])
                guesses.append(rng.choice(tokens if tokens and rng.random() < 0.9 else [0, STOP, 500]))
                expected.append(
                    fresh(reply + guesses) if guesses[-1] in tokens and guesses[-1] != STOP else empty
                )
            assert matchers.masks([Reply(matcher, token_array(reply), guesses)]) == [b"".join(expected)]
            kept = rng.choice([depth for depth, mask in enumerate(expected) if mask != empty])
            reply += [*guesses[:kept], rng.choice(tokens_of(expected[kept]))]


def test_stop_tokens_are_allowed_exactly_when_the_grammar_accepts(matchers):
    [a], [b] = encode("a"), encode("b")
    matcher = start(matchers, "start: /[ab]{2,3}/", stop_tokens=[STOP, b, VOCAB + 1])
    ends = [{0, STOP, b} & set(allowed(matchers, matcher, [a] * length)) for length in range(4)]
    assert ends == [set(), set(), {STOP, b}, {STOP, b}]
    assert allowed(matchers, matcher, [a] * 3) == [STOP, b]


@pytest.mark.parametrize("opening", ["", "{", '{"a"', '{"a":', '{"a": [1', '{"a": [1,', "{}"])
def test_json_cannot_loop_on_whitespace(matchers, opening):
    grammar = json_grammar({"type": "object", "x-guidance": {"whitespace_pattern": "\\s+"}})
    blanks = {token for text in (" ", "\n", "\t", "\r", "\n\n") for token in encode(text)}
    for choose in min, max:
        matcher, reply = start(matchers, grammar), encode(opening)
        while more := blanks.intersection(allowed(matchers, matcher, reply)):
            reply.append(choose(more))
            assert len(reply) < 50


def test_a_reply_that_leaves_its_grammar_is_allowed_nothing_and_harms_no_other(matchers):
    good, bad = (start(matchers, json_grammar()) for _ in range(2))
    ended = Reply(None, token_array())
    masks = matchers.masks([Reply(bad, token_array(encode("no"))), ended, Reply(good, token_array())])
    assert [bool(tokens_of(mask)) for mask in masks] == [False, False, True]
    assert matchers.masks([ended]) == [masks[1]]


def test_what_cannot_be_followed_is_refused(matchers, tmp_path):
    unsatisfiable = json_grammar({"type": "integer", "minimum": 2, "maximum": 1})
    check_grammar(json_grammar())
    with pytest.raises(GrammarError, match="minimum"):
        check_grammar(unsatisfiable)
    with pytest.raises(GrammarError, match="minimum"):
        start(matchers, unsatisfiable)
    with pytest.raises(GrammarError, match="needs a stop token"):
        start(matchers, json_grammar(), stop_tokens=[])
    (tmp_path / "config.json").write_text("{}")
    for folder in tmp_path, tmp_path / "missing":
        with pytest.raises(GrammarError, match="tokenizer"):
            start(Matchers(str(folder), VOCAB), json_grammar())


def test_a_long_chain_of_references_overflows_no_stack(matchers):
    def link(depth):
        return {"type": "array", "items": {"$ref": f"#/$defs/{depth + 1}"}}

    links = {str(depth): link(depth) for depth in range(8000)} | {"8000": {"type": "null"}}
    grammar = json_grammar({"$defs": links, "$ref": "#/$defs/0"})
    check_grammar(grammar)
    assert encode("[")[0] in allowed(matchers, start(matchers, grammar), encode("[[["))


def test_compiled_grammars_are_kept_within_bounds(matchers, monkeypatch):
    compiled, compile_grammar = [], module.compile_grammar
    monkeypatch.setattr(
        module, "compile_grammar", lambda *given: compiled.append(given[1]) or compile_grammar(*given)
    )
    monkeypatch.setattr(module, "_MAX_GRAMMARS", 2)
    monkeypatch.setattr(module, "_MAX_GRAMMAR_CHARS", 100)
    for text in ["a", "b", "a", "c", "a", "b", "d" * 100, "d" * 100]:
        start(matchers, f'start: "{text}"')
    for tenant in b"one", b"other", b"one":
        start(matchers, 'start: "e"', tenant=tenant)
    assert [grammar[8] for grammar in compiled] == list("abcbddee")


def test_a_guess_that_leads_to_a_dead_end_counts_only_if_it_is_drawn(matchers):
    grammar = 'start: "1" ("2" never | "3" "4")\nnever: never "5"'
    one, two, three, four = (encode(digit)[0] for digit in "1234")
    for drawn, following in (three, [four]), (two, []):
        matcher = start(matchers, grammar)
        [masks] = matchers.masks([Reply(matcher, token_array([one]), [two])])
        assert (tokens_of(masks[: len(masks) // 2]), any(masks[len(masks) // 2 :])) == ([two, three], False)
        assert allowed(matchers, matcher, [one, drawn]) == following
