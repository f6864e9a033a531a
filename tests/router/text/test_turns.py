import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from ekiden.core.hashing import Chain
from router.text.encoder import Encoder
from router.text.errors import PromptTooLongError
from router.text.turns import Turns
from tests.support.text import byte_reference, sentencepiece_style, smollm2_reference

WORDS = ["<s>", "<s>", "</s>", "a", " b", " ", "\n", "  ", "<", "s>", "e", "\u0301", "東", "12"]


def tokenizer(reference=None, divider=None, others=(), **stages):
    built = Tokenizer.from_str((reference or byte_reference()).backend_tokenizer.to_str())
    built.add_special_tokens([AddedToken("<s>", special=True, **divider or {}), *others])
    for name, stage in stages.items():
        setattr(built, name, stage)
    return built


KINDS = {
    "byte level": lambda: tokenizer(smollm2_reference(), normalizer=normalizers.NFC()),
    "space before the first word": lambda: tokenizer(sentencepiece_style()),
    "space after every token": lambda: tokenizer(
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)
    ),
    "strips the right": lambda: tokenizer(divider={"rstrip": True}, normalizer=normalizers.Prepend("a")),
    "strips the left": lambda: tokenizer(divider={"lstrip": True}),
    "whole words only": lambda: tokenizer(divider={"single_word": True}),
    "overlapping": lambda: tokenizer(others=["a<"]),
    "longer": lambda: tokenizer(others=["<s>a", AddedToken("</s>", rstrip=True, single_word=True)]),
}


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self):
        self.inner, self.chars = tokenizer(), 0
        self.get_added_tokens_decoder = self.inner.get_added_tokens_decoder

    def encode_batch_fast(self, texts, **options):
        self.chars += sum(map(len, texts))
        return self.inner.encode_batch_fast(texts, **options)


def cost(turns, counting, text, tenant=""):
    before = counting.chars
    turns.tokenize(text, 10**6, tenant)
    return counting.chars - before


@pytest.mark.parametrize("kind", KINDS)
def test_any_edit_gives_the_tokens_and_hashes_of_a_full_pass(kind):
    whole = KINDS[kind]()
    turns = Turns(Encoder(whole, "<s>"), max_weight=20_000)

    def converse(seed):
        rng, texts = random.Random(seed), [""]
        for _ in range(150):
            text = rng.choice(texts[-5:])
            text = text[: rng.choice([None, None, rng.randrange(len(text) + 1)])]
            texts.append(text + "".join(rng.choices(WORDS, k=8)))
            turn = turns.tokenize(texts[-1], 10**6, "")
            assert list(turn.tokens) == whole.encode(texts[-1], add_special_tokens=False).ids
            assert turn.chain.of(turn.tokens, b"seed", 4) == Chain().of(turn.tokens, b"seed", 4)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(converse, range(2)))


def test_only_what_is_new_is_tokenised_and_hashed():
    counting, start = Counting(), "<s>" + "a" * 999
    turns = Turns(Encoder(counting, "<s>"))
    first = turns.tokenize(start + "<s>open", 10**6, "")
    first.chain.of(first.tokens, b"seed", 10)
    assert first.lasting_tokens == 1000
    assert len(turns.tokenize(start + "<s>one<s>open", 10**6, "").chain.hashes) == 100
    assert cost(turns, counting, start + "<s>branch<s>open") == len("<s>branch<s>open")
    assert cost(turns, counting, start + "<s>one<s>two<s>open") == len("<s>two<s>open")
    assert cost(turns, counting, start + "<s>open", tenant="other") == len(start + "<s>open")


def test_memory_is_bounded_and_a_conversation_is_kept_once():
    counting = Counting()
    turns = Turns(Encoder(counting, "<s>"), max_weight=10_000)
    idle, active = "<s>idle" * 10, ""
    turns.tokenize(idle, 10**6, "")
    for _ in range(40):
        active += "<s>" + "a" * 99
        turns.tokenize(active + "<s>open", 10**6, "")
    assert cost(turns, counting, idle) == 0
    for other in range(20):
        assert cost(turns, counting, active + "<s>open") == 0
        turns.tokenize(f"<s>{other}" * 10, 10**6, "")
        assert turns.weight <= 10_000
    assert cost(turns, counting, idle) == len(idle)


def test_a_huge_conversation_is_refused_after_its_start():
    counting = Counting()
    with pytest.raises(PromptTooLongError, match="more than"):
        Turns(Encoder(counting, "<s>")).tokenize(("<s>" + "a" * 997) * 2000, 1000, "")
    assert counting.chars < 50_000
