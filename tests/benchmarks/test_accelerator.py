import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accelerator import Batch, decode_rate, serve
from tests.support.checksum_runner import COSTS
from tests.support.local_cluster import checksum_runner


def test_decode_is_timed_only_while_every_stream_runs():
    times_s = np.array([[1, 5, 5.5, 6, 6.5], [5, 5.5, 6, 6.5, 6.6]])
    assert decode_rate(times_s) == pytest.approx(4)
    with pytest.raises(RuntimeError, match="--reply-tokens"):
        decode_rate(np.array([[1, 2], [3, 4]]))


def test_every_token_of_a_batch_is_timed():
    batch = Batch([[first] * 20 for first in range(3)], reply_tokens=7)
    assert serve(checksum_runner("decode"), COSTS.step, batch).shape == (3, 7)


def test_it_needs_none_of_the_servers_libraries():
    hide = "import sys; sys.modules.update(ray=None, fastapi=None, pydantic=None, grpc=None)"
    command = [sys.executable, "-c", f"{hide}; import benchmarks.accelerator"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
