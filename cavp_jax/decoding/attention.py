"""A caption together with the attention weights that produced it."""

from typing import NamedTuple

import jax
from jaxtyping import Array, Int

from cavp_jax.decoding.generate import Decoder, draft, encode_for_decoding, teacher_force
from cavp_jax.decoding.sentence import Captions
from cavp_jax.models.bound import Bound
from cavp_jax.models.protocol import Regions, Weights


class Attended(NamedTuple):
    tokens: Int[Array, "*sentences steps"]
    words: Weights  # Each (*sentences, steps, items).
    sentences: Weights | None  # Each (sentences, items), for a paragraph.
    draft: Int[Array, " steps"] | None  # What CAAG's `semantic` weights are over.


def attended(model: Bound, regions: Regions, decoder: Decoder, best: Captions) -> Attended:
    """Reads one image's caption again, to get the weights with which it was written."""
    live = regions.mask.any(-1)
    outputs = teacher_force(model, encode_for_decoding(model, regions, decoder), best)
    weights = jax.tree.map(lambda x: x[..., 0, 0, :], (outputs.weights, outputs.sentence_weights))
    first = draft(model, model.encode(regions, None), live, decoder)
    return Attended(
        best.tokens[0, 0], weights[0], weights[1], None if first is None else first[0, 0]
    )
