"""One description of a model's weights: their checkpoint names, shapes and shardings.

The trees are generic in their leaf, which is a `Weight` in the description and an array once loaded.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar

from ekiden.config.sizes import FP8
from ekiden.core.settings import Quantization
from ekiden.models.spec import ModelSpec
from ekiden.models.split import Axis
from ekiden.models.weight import EIGHT_BIT_DTYPES, Tensor, Weight
from ekiden.ops.delta_rule import DeltaWeights
from ekiden.ops.matmul import Scaled, ScaledRows

Leaf = TypeVar("Leaf")

Narrow = Literal["none", "head", "all"]
"""Which matrices, of those not in 8 bits, are also kept as [out, in] in bfloat16, for steps of few rows."""

MTP_JOIN = "mtp.fc.weight"
_CHANNELS: tuple[Axis, ...] = ("state_keys", "state_keys", "state_values")  # queries, keys, values


class Linear(NamedTuple, Generic[Leaf]):
    kernel: Leaf | ScaledRows[Leaf]  # [in, out], unless it is in 8 bits
    bias: Leaf | None
    narrow: Leaf | None  # the kernel again, [out, in] in bfloat16; see `Narrow`


class AttentionBlock(NamedTuple, Generic[Leaf]):
    norm: Leaf
    qkv: Linear[Leaf]
    qk_norms: tuple[Leaf, Leaf] | None
    out: Linear[Leaf]


class RecurrentBlock(NamedTuple, Generic[Leaf]):
    norm: Leaf
    qkvz: Linear[Leaf]  # z gates the output
    ba: Linear[Leaf]
    rule: DeltaWeights[Leaf]
    out_norm: Leaf
    out: Linear[Leaf]


class FeedForward(NamedTuple, Generic[Leaf]):
    gate_up: Linear[Leaf]
    down: Linear[Leaf]


class Mixture(NamedTuple, Generic[Leaf]):
    router: Linear[Leaf]
    gate_up: Leaf | Scaled[Leaf]  # [experts, hidden, 2 * width]
    down: Leaf | Scaled[Leaf]  # [experts, width, hidden]
    shared: tuple[FeedForward[Leaf], Linear[Leaf]] | None  # and its gate


class Layer(NamedTuple, Generic[Leaf]):
    mixer: AttentionBlock[Leaf] | RecurrentBlock[Leaf]
    norm: Leaf
    feed_forward: FeedForward[Leaf] | Mixture[Leaf]


class PredictionHead(NamedTuple, Generic[Leaf]):
    """It shares the model's embedding and output matrix."""

    embedding_norm: Leaf
    hidden_norm: Leaf
    join: Linear[Leaf]  # from the two, in that order, to the layer's input
    layer: Layer[Leaf]
    norm: Leaf


class Model(NamedTuple, Generic[Leaf]):
    embedding: Leaf  # [vocab, hidden]
    layers: tuple[Layer[Leaf], ...]
    norm: Leaf
    head: Linear[Leaf]  # its kernel is a copy even where it is tied, since products want that order
    mtp: PredictionHead[Leaf] | None


@dataclass(frozen=True, slots=True)
class Storage:
    """What config.json leaves open about the checkpoint, and how the devices are to keep it."""

    prefix: str = "model"
    stacked_experts: Container[str] = frozenset()  # modules: a head may store its own another way
    fp8_names: Container[str] = frozenset()
    quantization: Quantization = "auto"  # of a checkpoint that has none
    expert_dtype: str | None = None  # if not the engine's, nor 8 bits
    narrow: Narrow = "none"
    mtp: bool = False  # load the prediction head


def describe(spec: ModelSpec, storage: Storage) -> Model[Weight]:
    """Leaves that are equal are one array. Whatever else the checkpoint holds is never read."""
    parts, prefix = _Parts(spec, storage), storage.prefix
    embedding = Tensor(f"{prefix}.embed_tokens.weight", ("vocab",), "hidden")
    head = embedding if spec.tied_embeddings else embedding._replace(name="lm_head.weight")
    narrow_dtype = None if storage.narrow == "none" else "bfloat16"
    return Model(
        embedding=Weight((embedding,), dtype=narrow_dtype),
        layers=tuple(
            parts.layer(
                f"{prefix}.layers.{index}", index in spec.recurrent_layers, index in spec.expert_layers
            )
            for index in range(spec.layers)
        ),
        norm=parts.norm(f"{prefix}.norm"),
        head=parts.linear(head, sensitive=True),
        mtp=parts.prediction_head() if storage.mtp else None,
    )


@dataclass(frozen=True, slots=True)
class _Parts:
    spec: ModelSpec
    storage: Storage

    def prediction_head(self) -> PredictionHead[Weight]:
        return PredictionHead(
            embedding_norm=self.norm("mtp.pre_fc_norm_embedding"),
            hidden_norm=self.norm("mtp.pre_fc_norm_hidden"),
            join=self.linear(Tensor(MTP_JOIN, ("hidden",), "hidden_pair"), sensitive=True),
            layer=self.layer("mtp.layers.0", recurrent=False, sparse=self.spec.experts is not None),
            norm=self.norm("mtp.norm"),
        )

    def layer(self, layer: str, recurrent: bool, sparse: bool) -> Layer[Weight]:
        norm, mlp = self.norm(f"{layer}.input_layernorm"), f"{layer}.mlp"
        return Layer(
            self.recurrent(f"{layer}.linear_attn", norm)
            if recurrent
            else self.attention(f"{layer}.self_attn", norm),
            self.norm(f"{layer}.post_attention_layernorm"),
            self.mixture(mlp) if sparse else self.feed_forward(mlp, "ffn"),
        )

    def attention(self, module: str, norm: Weight) -> AttentionBlock[Weight]:
        spec = self.spec
        qkv = _projections(module, "hidden", q="queries", k="kv_heads", v="kv_heads")
        qk_norms = self.norm(f"{module}.q_norm", "head_dim"), self.norm(f"{module}.k_norm", "head_dim")
        return AttentionBlock(
            norm=norm,
            qkv=self.linear(*qkv, bias=spec.qkv_bias),
            qk_norms=qk_norms if spec.qk_norm else None,
            out=self.linear(*_projections(module, "heads", o="hidden"), bias=spec.out_bias),
        )

    def recurrent(self, module: str, norm: Weight) -> RecurrentBlock[Weight]:
        def projection(name: str, *rows: Axis) -> Tensor:
            return Tensor(f"{module}.in_proj_{name}.weight", rows, "hidden")

        return RecurrentBlock(
            norm=norm,
            qkvz=self.linear(projection("qkv", *_CHANNELS), projection("z", "state_values")),
            ba=self.linear(projection("b", "state_heads"), projection("a", "state_heads"), sensitive=True),
            rule=DeltaWeights(
                Weight((Tensor(f"{module}.conv1d.weight", _CHANNELS, "window"),), transposed=True),
                Weight((Tensor(f"{module}.A_log", ("state_heads",)),), dtype="float32"),
                Weight((Tensor(f"{module}.dt_bias", ("state_heads",)),), dtype="float32"),
            ),
            out_norm=Weight((Tensor(f"{module}.norm.weight", ("state_dim",)),), dtype="float32"),
            out=self.linear(*_projections(module, "state_values", out="hidden")),
        )

    def feed_forward(self, module: str, width: Axis) -> FeedForward[Weight]:
        return FeedForward(
            self.linear(*_projections(module, "hidden", gate=width, up=width), bias=self.spec.mlp_bias),
            self.linear(*_projections(module, width, down="hidden"), bias=self.spec.mlp_bias),
        )

    def mixture(self, module: str) -> Mixture[Weight]:
        assert self.spec.experts is not None
        experts, shared = f"{module}.experts", None
        if experts in self.storage.stacked_experts:
            gate_up = [
                Tensor(f"{experts}.gate_up_proj", ("expert_ffn", "expert_ffn"), "hidden", stacked=True)
            ]
            down = [Tensor(f"{experts}.down_proj", ("hidden",), "expert_ffn", stacked=True)]
        else:
            gate_up = _projections(experts + ".{}", "hidden", gate="expert_ffn", up="expert_ffn")
            down = _projections(experts + ".{}", "expert_ffn", down="hidden")
        if self.spec.experts.shared_width:
            gate = Tensor(f"{module}.shared_expert_gate.weight", ("one",), "hidden")
            shared = (
                self.feed_forward(f"{module}.shared_expert", "shared_ffn"),
                self.linear(gate, sensitive=True),
            )
        router = self.linear(Tensor(f"{module}.gate.weight", ("choices",), "hidden"), sensitive=True)
        return Mixture(router, self.experts(*gate_up), self.experts(*down), shared)

    def norm(self, module: str, axis: Axis = "hidden") -> Weight:
        weight = Weight((Tensor(f"{module}.weight", (axis,)),))
        return replace(weight, dtype="float32", offset=1) if self.spec.centred_norms else weight

    def linear(self, *tensors: Tensor, bias: bool = False, sensitive: bool = False) -> Linear[Weight]:
        """Projections of the same input, fused into one product."""
        kernel = self.matrix(tensors, sensitive=sensitive)
        kind = "head" if tensors[0].rows == ("vocab",) else "all"
        narrow = self.storage.narrow in ("all", kind) and not kernel.is_scaled
        biases = tuple(Tensor(tensor.name.removesuffix("weight") + "bias", tensor.rows) for tensor in tensors)
        return Linear(
            replace(kernel, transposed=not kernel.is_scaled),
            Weight(biases) if bias else None,
            Weight(tensors, dtype="bfloat16") if narrow else None,
        )

    def experts(self, *tensors: Tensor) -> Weight:
        matrix = self.matrix(tensors)
        return replace(matrix, transposed=True, dtype=matrix.dtype or self.storage.expert_dtype)

    def matrix(self, tensors: tuple[Tensor, ...], sensitive: bool = False) -> Weight:
        """The `sensitive` ones are those that Qwen's own FP8 checkpoints leave as they were.

        In such a checkpoint the tensor's type decides, which says all that modules_to_not_convert does.
        """
        if self.spec.scale_block and tensors[0].name.format(0) in self.storage.fp8_names:
            return Weight(tensors, dtype=FP8, scale_block=self.spec.scale_block)
        if sensitive or self.spec.quantized:
            return Weight(tensors)
        return Weight(tensors, dtype=EIGHT_BIT_DTYPES.get(self.storage.quantization))


def _projections(module: str, source: Axis, **outputs: Axis) -> list[Tensor]:
    return [Tensor(f"{module}.{name}_proj.weight", (rows,), source) for name, rows in outputs.items()]
