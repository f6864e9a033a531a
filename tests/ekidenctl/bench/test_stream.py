import pytest

from ekidenctl.bench.stream import EventReader, StreamError, Usage

STREAM = (
    b': ping\r\n\r\ndata: {"choices":[{"text":""}]}\n\n'
    b'data: {"choices":[{"text":"\xc3\xa9"}],"usage":null}\r\n\r\n'
    b'data:{"choices":[{"text":"","finish_reason":"length"}]}\n\n'
    b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":3,"prompt_tokens_details":null}}\n\n'
    b"data: [DONE]\n\n"
)


def test_a_stream_reads_the_same_wherever_it_is_cut():
    for cut in range(len(STREAM)):
        reader = EventReader()
        chunks = reader.feed(STREAM[:cut]) + reader.feed(STREAM[cut:])
        assert (chunks, reader.finished, reader.usage) == (2, True, Usage(9, 3, None))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'data: {"error":{"message":"worker\\u001b\\nlost"}}\n', "^worker lost$"),
        (b"data: [1]\n", "not a completion chunk"),
        (b"data: {\n", "not a completion chunk"),
        (b"x" * (2 << 20), "over 1 MiB"),
    ],
    ids=["error", "list", "cut", "endless"],
)
def test_a_broken_stream_fails_its_request(data, message):
    with pytest.raises(StreamError, match=message):
        EventReader().feed(data)
