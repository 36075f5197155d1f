"""CAVP (Zha et al., Context-Aware Visual Policy Network for Fine-Grained Image Captioning)."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavp_jax.models import fast
from cavp_jax.models.attention import Attention
from cavp_jax.models.inputs import ImageEncoder, WordEmbedding
from cavp_jax.models.layers import LSTM, Linear, LSTMState
from cavp_jax.models.protocol import Model, Position, Regions, Weights, Words, require
from cavp_jax.models.seeds import Seed, dropout
from cavp_jax.models.visual_policy import (
    OPTIONS,
    PROJECTIONS,
    Gates,
    History,
    Memory,
    Vector,
    VisualPolicy,
)


class State(NamedTuple):
    visual: dict[str, LSTMState]
    language: LSTMState
    history: History
    v: Vector  # The latest visual output, which the next step adds to the history. First, g.


def first_state(
    policy: VisualPolicy, history: History, first: Float[Array, "images #rows hidden"]
) -> State:
    """Returns the state with all LSTMs at zero. `first` will be the history's first entry."""
    images, rows, _, hidden = history.values.entries.shape
    language = LSTMState.zeros(images, rows, hidden)
    first = jnp.broadcast_to(fast.to_compute_dtype(first), language.h.shape)
    return State(policy.initial_lstms((images, rows)), language, history, first)


class CAVPBase(Model):
    """What CAVP for sentences and for paragraphs have in common.

    Attributes:
        context: `history` attends over all earlier visual outputs; `last` takes the last (Eq. 8).
        composition: `linear` is Eq. 7, W_c [f; rᵢ]; `difference` is the authors' code, f − rᵢ.
        lstms: `shared` by all heads (Eq. 14); one more for the `context` head (with last-step
            context, for the composition head); or `separate` for each.
        boxes: Append each region's box and area to its features, as the authors' code does.
        batch_norm: Normalise the regions' features, as the authors' code does.
        whole_image: The first region is a backbone's vector for the whole image, such as SigLIP's
            pooled one. W_g reads it beside the regions' mean. The paper has no such vector.
        input_dropout: Of the raw features, before W_r and W_g. The paper has none.
    """

    hidden: int = 1300
    embedding: int = 1000
    attention: int = 1024
    dropout: float = 0.5
    context: str = "history"
    composition: str = "linear"
    lstms: str = "shared"
    boxes: bool = False
    batch_norm: bool = False
    whole_image: bool = False
    input_dropout: float = 0.0

    projection_names = PROJECTIONS

    @property
    def reads_boxes(self) -> bool:
        return self.boxes

    @property
    def cloned_head(self) -> str:
        return "output"

    @nn.nowrap
    def validated(self) -> Self:
        require(self, positive="hidden embedding attention", fractions="dropout input_dropout")
        for field, choices in OPTIONS.items():
            if getattr(self, field) not in choices:
                raise ValueError(f"{field} must be one of {', '.join(choices)}")
        return self

    @nn.nowrap
    def make_head(self, name: str) -> Attention:
        """Builds the `single`, `context`, `composition` or `output` head. Subclasses may differ."""
        return Attention(self.attention)

    @nn.nowrap
    def make_policy(self) -> VisualPolicy:
        options = self.context, self.composition, self.lstms
        return VisualPolicy(self.hidden, self.attention, *options, self.make_head)

    def setup(self) -> None:
        self.words = WordEmbedding(self.classes, self.embedding, self.dropout)
        self.image = ImageEncoder(
            self.hidden,
            self.dropout,
            self.boxes,
            self.batch_norm,
            whole_image=self.whole_image,
            input_dropout=self.input_dropout,
        )
        self.policy = self.make_policy()
        self.language = LSTM(self.hidden)
        self.classifier = Linear(self.classes, per_row=True)

    def logits(self, output: Float[Array, "*rows hidden"]) -> Float[Array, "*rows vocab_size"]:
        return self.classifier(output)  # Eq. 19


class CAVP(CAVPBase):
    """The visual policy chooses v; the language policy turns it into a word."""

    def encode(self, regions: Regions, seed: Seed | None) -> Memory:
        return self.policy.encode(self.image(regions, seed))

    def initial_state(self, memory: Memory, shape: tuple[int, ...], steps: int) -> State:
        history = self.policy.empty_history(shape, steps)
        return first_state(self.policy, history, memory.image.pooled[:, None])

    def embed(self, memory: Memory, words: Words, seed: Seed | None) -> Gates:
        return self.policy.embed(memory, self.words(words, seed))

    def recur(
        self, memory: Memory, state: State, inputs: Gates, position: Position, seed: Seed | None
    ) -> tuple[State, Array, Weights]:
        visual = self.policy.observe(state.visual, state.language.h, inputs)
        history = self.policy.append(state.history, state.v, position)
        v, weights, history = self.policy(memory, visual, history, position)
        language = self.language(state.language, v, visual["single"].h)  # Eq. 18
        output = dropout(language.h, self.dropout, seed, "output")
        return State(visual, language, history, v), output, weights
