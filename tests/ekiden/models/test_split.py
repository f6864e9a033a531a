import itertools
from dataclasses import replace

import pytest

from ekiden.core.errors import EkidenError
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return read_spec(write_checkpoint("qwen3_5_moe", tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(("tensor", "ranks", "experts"), [(8, 1, None), (2, 4, 2), (1, 8, 1), (8, 4, None)])
def test_every_part_of_every_expert_is_on_one_device(spec, tensor, ranks, experts):
    split = Split(spec, tensor, ranks, experts)
    shares = [(split.share("experts", n), split.share("expert_ffn", n)) for n in range(split.devices)]
    held = [part for share in shares for part in itertools.product(*share)]
    assert sorted(held) == list(itertools.product(range(16), range(64)))


@pytest.mark.parametrize(
    ("changes", "layout", "complaint"),
    [
        ({"heads": 16}, (16,), "tensor_parallel: 16 .* 8 linear-attention key heads .* It can be 1, 2, 4, 8"),
        ({}, (8, 4, 32), "expert_parallel: 32 .* 16 experts .* It can be 1, 2, 4, 8, 16"),
        ({}, (1, 3), "width of 64 does not divide by 3. Use another number of devices"),
        ({"experts": None}, (2, 1, 2), "it has no experts. It can be 1."),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(spec, changes, layout, complaint):
    with pytest.raises(EkidenError, match=complaint):
        Split(replace(spec, **changes), *layout)
