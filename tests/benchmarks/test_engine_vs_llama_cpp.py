import pytest
from tokenizers import Tokenizer

from benchmarks.engine_vs_llama_cpp import decode_rate, prefill_rate
from benchmarks.harness import Stream
from tests.support.checkpoints import write_checkpoint


def test_rates_count_tokens_not_chunks_and_only_while_all_streams_decode(tmp_path):
    tokenizer = Tokenizer.from_file(str(write_checkpoint("qwen3", tmp_path) / "tokenizer.json"))
    # A digit is a token. The first stream crawls until the second begins, which sprints once alone.
    first = [(1, "1"), (5, "1"), *((at_s, "1") for at_s in range(10, 31))]
    second = [*((at_s, "1234") for at_s in range(10, 31, 2)), (30.5, "12345678")]
    streams = [Stream(0, chunks, 500, 0, sum(len(text) for _, text in chunks)) for chunks in (first, second)]
    assert prefill_rate(streams) == pytest.approx(1000 / 10)
    assert decode_rate(streams, tokenizer) == pytest.approx(1 + 2)
