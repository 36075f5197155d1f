"""What a loss term is given."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from cavp_jax.models.protocol import Weights


class Forward(NamedTuple):
    """The model's pass over a batch of captions: the references, or its own samples.

    `*tokens` is (steps, images, rows). For a paragraph, an axis of sentences comes before those.
    """

    logits: dict[str, Float[Array, "*tokens vocab_size"]]  # `word`, and under CAAG `auxiliary`.
    tokens: Int[Array, "*tokens"]  # The word that each position should predict.
    mask: Bool[Array, "*tokens"]  # False for padding, where all else is finite but arbitrary.
    attention: Weights  # Each (*tokens, items), as the model's `step` names them.
    advantage: Float[Array, "*#tokens"] | None = None  # Of samples: the reward minus the baseline.
    expert: Int[Array, "*tokens"] | None = None  # Of references: behaviour cloning's choices,
    cloned: Float[Array, "*tokens 3"] | None = None  # and the weights that should follow them.
    stop: Float[Array, "sentences images rows 2"] | None = None  # A paragraph's stop logits.
