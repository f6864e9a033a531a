import random

from tests.support.text import ask, encode, model_text, sentencepiece_style, smollm2_reference, smollm2_text

WORDS = ["a", " b", " ", "\n", "é", " 東京", "🏃‍♀️", " 🎽", "𠮷", " Привет", "\ufffd", " ."]


def shown(parser, tokens):
    pieces = [piece for token in tokens for piece in parser.push(token)] + parser.finish()
    assert all(kind == "content" and text for kind, text in pieces)
    return "".join(text for _, text in pieces)


def check_every_ending(tokens):
    """Wherever the reply ends, its pieces add up to the library's own decoding."""
    prompt = smollm2_text().token_prompt([1], 2)
    for count in range(len(tokens) + 1):
        expected = smollm2_reference().backend_tokenizer.decode(tokens[:count], skip_special_tokens=True)
        assert shown(prompt.parser(), tokens[:count]) == expected


def test_text_cut_at_any_token():
    rng = random.Random(0)
    for _ in range(50):
        check_every_ending(encode("".join(rng.choices(WORDS, k=20))))


def test_tokens_that_form_no_valid_text():
    rng = random.Random(1)
    texts = smollm2_reference().backend_tokenizer.decode_batch([[token] for token in range(49152)])
    broken = [token for token, text in enumerate(texts) if "\ufffd" in text]
    odd = [0, 1, 2, *encode("a b")]  # special and ordinary
    for _ in range(40):
        check_every_ending(rng.choices(broken + odd, k=50))


def test_byte_fallback_and_the_opening_space():
    rng, reference = random.Random(2), sentencepiece_style("{{ messages[0].content }}")
    text = model_text(reference)
    chat, completion = text.chat_prompt(ask("a"), 9), text.token_prompt([1], 2)
    for _ in range(200):
        tokens = reference.encode("a" + "".join(rng.choices(WORDS, k=20)))
        expected = reference.decode(tokens, skip_special_tokens=True)
        assert (shown(chat.parser(), tokens), shown(completion.parser(), tokens)) == (
            expected,
            " " + expected,
        )


def test_each_tokens_bytes():
    reference = sentencepiece_style()
    text, padding = model_text(reference), len(reference)
    tokens = reference.convert_tokens_to_ids(["▁a", "<0xE6>", "<0xFF>", "</s>", "<think>", "plainword"])
    expected = [b" a", b"\xe6", b"\xff", b"</s>", b"<think>", b"plainword", b""]
    assert [text.token_bytes(token) for token in [*tokens, padding]] == expected
    *start, last = reference.encode("東")
    assert shown(text.token_prompt([1], 2).parser(), [*start, padding, last]) == " 東"
