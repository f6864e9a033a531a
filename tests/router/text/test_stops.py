import random

from router.text.stops import StopScanner


def word(rng, longest):
    return "".join(rng.choices("ab.", k=rng.randint(0, longest)))


def cut_at_first_stop(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if stop and text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


def scan(pieces, stops):
    scanner, shown = StopScanner(stops), ""
    for piece in pieces:
        shown += scanner.push(piece)
        if scanner.stopped:
            assert scanner.stopped in stops and scanner.cut.startswith(scanner.stopped)
            assert "".join(pieces).startswith(shown + scanner.cut)
            return shown, True
        assert not scanner.held or any(stop.startswith(scanner.held) for stop in stops)
    return shown + scanner.held, False


def test_every_split_of_a_text_gives_the_same_result():
    rng = random.Random(0)
    for _ in range(500):
        text, stops = word(rng, 10), [word(rng, 4) for _ in range(rng.randint(0, 3))]
        expected = cut_at_first_stop(text, stops)
        assert scan(text, stops) == expected
        for end in range(len(text) + 1):
            for start in range(end + 1):
                assert scan([text[:start], text[start:end], text[end:]], stops) == expected
