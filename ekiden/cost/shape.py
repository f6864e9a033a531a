"""What a model's sizes say about its cost. Covers more architectures than can be run."""

from dataclasses import dataclass
from pathlib import Path

from ekiden.models.spec import ModelSpec, Recurrence, read_spec


@dataclass(frozen=True, slots=True)
class ModelShape:
    layers: int
    hidden: int
    vocab_size: int
    max_positions: int
    attention_layers: int  # the others are recurrent
    heads: int
    kv_heads: int
    head_dim: int
    dense_weights: int  # that every token uses, the output matrix aside
    tied_embeddings: bool
    experts: int
    experts_per_token: int
    expert_weights: int  # of all experts in all layers
    head_weights: int  # of the prediction head, which `weights` leaves out; 0 if there is none
    quantized: bool
    recurrence: Recurrence | None

    @property
    def output_weights(self) -> int:
        return self.vocab_size * self.hidden

    @property
    def weights(self) -> int:
        return self.dense_weights + self.expert_weights + self.output_weights * (2 - self.tied_embeddings)


def read_shape(folder: Path) -> ModelShape:
    return shape_of(read_spec(folder, on_paper=True))


def shape_of(spec: ModelSpec) -> ModelShape:
    query_matrices = 2 + spec.gated_attention  # queries, output, and perhaps a gate
    attention_rows = spec.head_dim * (query_matrices * spec.heads + 2 * spec.kv_heads)
    dense_rows = spec.attention_layers * attention_rows
    dense_rows += (spec.layers - len(spec.expert_layers)) * 3 * spec.ffn
    expert_rows, feed_forward_rows = 0, 3 * spec.ffn
    if state := spec.recurrence:
        keys, values = state.key_heads * state.key_dim, state.value_heads * state.value_dim
        dense_rows += len(state.layers) * (2 * keys + 3 * values)
    if experts := spec.experts:
        dense_rows += len(experts.layers) * (experts.total + 3 * experts.shared_width)
        expert_rows = len(experts.layers) * experts.total * 3 * experts.width
        feed_forward_rows = experts.total * (1 + 3 * experts.width) + 3 * experts.shared_width
    head_rows = 2 * spec.hidden + attention_rows + feed_forward_rows if spec.prediction_head else 0

    return ModelShape(
        layers=spec.layers,
        hidden=spec.hidden,
        vocab_size=spec.vocab_size,
        max_positions=spec.max_positions,
        attention_layers=spec.attention_layers,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        dense_weights=dense_rows * spec.hidden,
        tied_embeddings=spec.tied_embeddings,
        experts=experts.total if experts else 0,
        experts_per_token=experts.per_token if experts else 0,
        expert_weights=expert_rows * spec.hidden,
        head_weights=head_rows * spec.hidden,
        quantized=spec.quantized,
        recurrence=spec.recurrence,
    )
