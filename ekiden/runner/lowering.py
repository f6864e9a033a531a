"""From what one device does to a program for a mesh, with shapes alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Lowered

from ekiden.models.sharding import whole_shape
from ekiden.runner import cpu_options

WHOLE = P()


@dataclass(frozen=True, slots=True)
class Lowering:
    """With an abstract mesh, call the methods under `jax.sharding.use_abstract_mesh`."""

    mesh: Mesh | AbstractMesh
    exact: bool = False  # accelerators round float32 products to fewer bits unless they are told not to

    @property
    def chip(self) -> Any:
        return self.mesh.abstract_mesh.abstract_device

    @property
    def platform(self) -> str:
        return str(self.chip.platform)

    def array(
        self, shape: tuple[int, ...], dtype: str = "int32", partition: P = WHOLE
    ) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, partition))

    def spread(self, local: Any, partition: P) -> Any:
        """From a tree of the shapes that each device holds to the arrays that they make together."""
        sharding = NamedSharding(self.mesh, partition)
        return jax.tree.map(
            lambda part: self.array(whole_shape(part.shape, sharding), part.dtype, partition), local
        )

    def lower(
        self,
        local: Callable[..., Any],
        arguments: tuple[Any, ...],
        out: Any,
        *donated: str,
        on_cpu: cpu_options.Options = cpu_options.PLAIN,
    ) -> Lowered:
        """`local` is what one device does with its shares of the arguments."""
        partitions = jax.tree.map(lambda argument: argument.sharding.spec, arguments)
        spread = jax.shard_map(local, mesh=self.mesh, in_specs=partitions, out_specs=out, check_vma=False)
        shardings = jax.tree.map(lambda partition: NamedSharding(self.mesh, partition), out)
        with jax.default_matmul_precision("highest" if self.exact else "default"):
            options = on_cpu if self.platform == "cpu" else None
            jitted = jax.jit(
                spread, out_shardings=shardings, donate_argnames=donated, compiler_options=options
            )
            lowered: Lowered = jitted.trace(*arguments).lower(lowering_platforms=(self.platform,))
        return lowered
