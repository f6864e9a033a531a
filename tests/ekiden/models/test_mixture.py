from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from ekiden.models.mixture import mix_experts
from ekiden.models.sharding import RANK_AXIS, make_mesh
from ekiden.models.spec import read_spec
from ekiden.models.split import Split
from ekiden.models.weights import Linear, Mixture
from tests.support.checkpoints import write_checkpoint
from tests.support.runners import DEVICES


class CountingExperts:
    """Gives how many of a row's choices fall to this device."""

    sizes = SimpleNamespace(local=4)

    def __call__(self, x, choices, gate_up, down):
        own = (choices.experts >= 0) & (choices.experts < self.sizes.local)
        return jnp.broadcast_to(own.sum(1, keepdims=True), x.shape).astype(x.dtype)


def test_each_choice_reaches_one_device_and_padding_makes_none(tmp_path):
    split, random = Split(read_spec(write_checkpoint("qwen3_moe", tmp_path)), 2, 2), np.random.default_rng(0)
    block = Mixture(
        Linear(jnp.asarray(random.normal(size=(128, 16)), jnp.bfloat16), None, None), None, None, None
    )
    mix = jax.shard_map(
        lambda x, real_rows: mix_experts(block, x, real_rows[0], split, CountingExperts()),
        mesh=make_mesh(DEVICES[:4], ranks=2),
        in_specs=P(RANK_AXIS),
        out_specs=P(RANK_AXIS),
        check_vma=False,
    )
    counts = jax.jit(mix)(jnp.asarray(random.normal(size=(8, 128)), jnp.bfloat16), np.array([1, 3]))
    assert counts[:, 0].tolist() == [3, 0, 0, 0, 3, 3, 3, 0]
