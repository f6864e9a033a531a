"""Some XLA forms are spelt differently for a CPU."""

import jax


def on_cpu() -> bool:
    """Whether the code being traced is for a CPU. A mesh says so, even one of chips that are not here."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return bool((device.platform if device else jax.default_backend()) == "cpu")
