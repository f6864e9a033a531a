import random
from types import SimpleNamespace

import pytest

from router.text.detokenizer import Detokenizer
from tests.support.text import encode, model_text, sentencepiece_style, smollm2_reference, smollm2_text

WORDS = ["a", " b", " ", "\n", "é", " 東京", "🏃‍♀️", " 🎽", "𠮷", " Привет", "\ufffd", " ."]


def check_every_ending(text, reference, tokens):
    """Wherever the reply ends, the pieces so far and the rest add up to the library's own decoding."""
    detokenizer, shown = text.detokenizer(continues_text=False), ""
    for count, token in enumerate(tokens, start=1):
        shown += detokenizer.push(token)
        assert shown + detokenizer.rest() == reference.decode(tokens[:count], skip_special_tokens=True)
        assert not detokenizer.rest().strip("\ufffd")


def test_text_cut_at_any_token():
    rng = random.Random(0)
    for _ in range(100):
        check_every_ending(smollm2_text(), smollm2_reference(), encode("".join(rng.choices(WORDS, k=20))))


def test_tokens_that_form_no_valid_text():
    rng, reference = random.Random(1), smollm2_reference()
    broken = [token for token in range(49152) if "\ufffd" in reference.backend_tokenizer.decode([token])]
    odd = [0, 1, 2, *encode("a b")]  # special and ordinary
    for _ in range(40):
        check_every_ending(smollm2_text(), reference, rng.choices(broken + odd, k=100))
    for run in range(28, 36):
        check_every_ending(smollm2_text(), reference, encode("🎽")[:1] * run + encode("🎽a"))


def test_byte_fallback_and_the_opening_space():
    rng, reference, text = random.Random(2), sentencepiece_style(), model_text(sentencepiece_style())
    for _ in range(200):
        tokens = reference.encode("a" + "".join(rng.choices(WORDS, k=20)))
        for continues_text, opening in ((False, ""), (True, " ")):
            detokenizer = text.detokenizer(continues_text=continues_text)
            shown = "".join(map(detokenizer.push, tokens)) + detokenizer.rest()
            assert shown == opening + reference.decode(tokens, skip_special_tokens=True)


def test_ids_past_the_tokenizers_end_have_no_text():
    reference = sentencepiece_style()
    detokenizer = model_text(sentencepiece_style()).detokenizer(continues_text=False)
    *start, last = reference.encode("a東")
    assert "".join(map(detokenizer.push, [*start, *[len(reference)] * 40, last])) == "a東"


@pytest.mark.parametrize("token", [encode(" a")[0], encode("🎽")[-1], 2])
def test_the_work_for_a_token_does_not_grow(token):
    windows = [0]

    def decode(tokens, **options):
        windows.append(len(tokens))
        return smollm2_reference().backend_tokenizer.decode(tokens, **options)

    detokenizer = Detokenizer(SimpleNamespace(decode=decode), frozenset({2}))
    for _ in range(500):
        detokenizer.push(token)
    assert max(windows) <= 32
