import numpy as np
import pytest
from jax.sharding import use_abstract_mesh

from ekiden.core.layout import CacheLayout
from ekiden.core.step import Limits
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.models.weights import Storage
from ekiden.multihost.collectives import Collective, lower_broadcast, lower_permute
from ekiden.runner.cache import CachePrograms
from ekiden.runner.programs import Programs
from tests.support.checkpoints import write_checkpoint
from tests.support.runners import DEVICES
from tests.support.tpu import CHIPS, tpu_mesh
from tests.support.transport_contract import LAYOUT, expected_bits

TPU_LAYOUT = CacheLayout(layers=32, kv_heads=8, head_dim=128, page_size=256, dtype="bfloat16")


def test_a_broadcast_keeps_every_bit():
    bits = expected_bits("any", 0, 2)
    spread = Collective(lower_broadcast, DEVICES[:3], LAYOUT)(2, bits)
    assert [np.array_equal(np.asarray(s.data), bits) for s in spread.addressable_shards] == [True] * 3


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("lower", "devices", "operation"),
    [(lower_permute, 2, "collective_permute"), (lower_broadcast, 16, "all_reduce")],
)
def test_the_collectives_lower_for_tpus(chip, lower, devices, operation):
    with use_abstract_mesh(mesh := tpu_mesh(chip, devices)):
        assert f"stablehlo.{operation}" in lower(mesh, TPU_LAYOUT, 1).as_text()


@pytest.mark.parametrize("chip", CHIPS)
def test_both_ends_of_a_move_within_a_host_lower_for_tpus(chip, tmp_path):
    """Between them is a `device_put`, which is no program as long as each device has the whole frame."""
    spec = read_spec(write_checkpoint("llama", tmp_path))
    layout = CacheLayout(spec.layers, spec.kv_heads, spec.head_dim, 128, "bfloat16")

    def lower(program, devices):
        with use_abstract_mesh(mesh := tpu_mesh(chip, devices)):
            split, limits = Split(spec, devices), Limits(512, 4, 128)
            return program(Programs(split, layout, limits, mesh, "bfloat16", Storage(), "xla", 8).cache, 2)

    sent, taken = lower(CachePrograms.read, 2).out_info, lower(CachePrograms.write, 4).in_avals[0][2]
    assert (sent.shape, sent.dtype) == (taken.shape, taken.dtype) == (layout.frame_shape(2), "uint16")
