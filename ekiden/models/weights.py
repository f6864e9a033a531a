"""One description of a model's weights: their checkpoint names, shapes and shardings.

The trees are generic in their leaf, which is a `Weight` in the description and an array once loaded.
"""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import jax
from jax.sharding import PartitionSpec

from ekiden.models.sharding import MESH_AXIS
from ekiden.models.spec import ModelSpec
from ekiden.models.split import DIVIDED_AXES, Axis, Split

Leaf = TypeVar("Leaf")


class Linear(NamedTuple, Generic[Leaf]):
    kernel: Leaf  # [in, out]
    bias: Leaf | None
    narrow: Leaf | None  # the kernel again, [out, in] in bfloat16; see `describe`


class AttentionBlock(NamedTuple, Generic[Leaf]):
    norm: Leaf
    qkv: Linear[Leaf]
    qk_norms: tuple[Leaf, Leaf] | None
    out: Linear[Leaf]


class FeedForwardBlock(NamedTuple, Generic[Leaf]):
    norm: Leaf
    gate_up: Linear[Leaf]
    down: Linear[Leaf]


class Layer(NamedTuple, Generic[Leaf]):
    attention: AttentionBlock[Leaf]
    feed_forward: FeedForwardBlock[Leaf]


class Model(NamedTuple, Generic[Leaf]):
    embedding: Leaf  # [vocab, hidden]
    layers: tuple[Layer[Leaf], ...]
    norm: Leaf
    head: Linear[Leaf]  # its kernel is a copy even where it is tied, since products want that order


class Tensor(NamedTuple):
    """An entry of the checkpoint."""

    name: str
    axes: tuple[Axis, ...]


@dataclass(frozen=True, slots=True)
class Weight:
    """An array on the devices. Each holds its shares of `tensors`, joined along their first axis."""

    tensors: tuple[Tensor, ...]
    transposed: bool = False
    dtype: str | None = None  # if not the engine's

    @property
    def partition(self) -> PartitionSpec:
        names = [MESH_AXIS if axis in DIVIDED_AXES else None for axis in self.tensors[0].axes]
        return PartitionSpec(*(names[::-1] if self.transposed else names))

    def local_shape(self, split: Split) -> tuple[int, ...]:
        rows = sum(len(split.share(tensor.axes[0])) for tensor in self.tensors)
        shape = (rows, *(len(split.share(axis)) for axis in self.tensors[0].axes[1:]))
        return shape[::-1] if self.transposed else shape

    def shape(self, split: Split) -> tuple[int, ...]:
        sizes = zip(self.local_shape(split), self.partition, strict=True)
        return tuple(size * split.devices if divided else size for size, divided in sizes)


def describe(spec: ModelSpec, narrow: bool = False) -> Model[Weight]:
    """`narrow` adds each matrix as a bfloat16 checkpoint has it: the same numbers in half the bytes.

    Leaves that are equal are one array.
    """
    embedding = Weight((Tensor("model.embed_tokens.weight", ("vocab", "hidden")),))
    head = embedding.tensors if spec.tied_embeddings else (Tensor("lm_head.weight", ("vocab", "hidden")),)
    model = Model(
        embedding=embedding,
        layers=tuple(_layer(spec, f"model.layers.{index}") for index in range(spec.layers)),
        norm=_norm("model.norm"),
        head=Linear(Weight(head, transposed=True), None, None),
    )
    if narrow:
        model = jax.tree.map(_add_narrow, model, is_leaf=lambda node: isinstance(node, Linear))
        model = model._replace(embedding=replace(embedding, dtype="bfloat16"))
    return model


def _add_narrow(node: Linear[Weight] | Weight) -> Linear[Weight] | Weight:
    if isinstance(node, Weight):
        return node
    return node._replace(narrow=Weight(node.kernel.tensors, dtype="bfloat16"))


def _layer(spec: ModelSpec, layer: str) -> Layer[Weight]:
    attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    qk_norms = _norm(f"{attn}.q_norm", "head_dim"), _norm(f"{attn}.k_norm", "head_dim")
    return Layer(
        AttentionBlock(
            norm=_norm(f"{layer}.input_layernorm"),
            qkv=_linear(attn, "hidden", {"q": "heads", "k": "kv_heads", "v": "kv_heads"}, spec.qkv_bias),
            qk_norms=qk_norms if spec.qk_norm else None,
            out=_linear(attn, "heads", {"o": "hidden"}, spec.out_bias),
        ),
        FeedForwardBlock(
            norm=_norm(f"{layer}.post_attention_layernorm"),
            gate_up=_linear(mlp, "hidden", {"gate": "ffn", "up": "ffn"}, spec.mlp_bias),
            down=_linear(mlp, "ffn", {"down": "hidden"}, spec.mlp_bias),
        ),
    )


def _norm(module: str, axis: Axis = "hidden") -> Weight:
    return Weight((Tensor(f"{module}.weight", (axis,)),))


def _linear(module: str, source: Axis, outputs: dict[str, Axis], bias: bool) -> Linear[Weight]:
    """Projections of the same input, fused into one product."""
    kernels = tuple(Tensor(f"{module}.{name}_proj.weight", (out, source)) for name, out in outputs.items())
    biases = tuple(Tensor(f"{module}.{name}_proj.bias", (out,)) for name, out in outputs.items())
    return Linear(Weight(kernels, transposed=True), Weight(biases) if bias else None, None)
