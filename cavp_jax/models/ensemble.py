"""Several captioners with one vocabulary, decoded as one."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from cavp_jax.models.protocol import Feed, Model, Position, Regions, Weights, Words
from cavp_jax.models.seeds import Seed


class Ensemble(Model):
    """The mean of the members' probabilities. The attention weights are the first member's."""

    members: tuple[Model, ...]

    @staticmethod
    def join(variables: Sequence[PyTree]) -> PyTree:
        """Makes the ensemble's variables from each member's."""
        return {
            collection: {
                f"members_{index}": member.get(collection, {})
                for index, member in enumerate(variables)
            }
            for collection in ("params", "statistics")
        }

    @property
    def reads_draft(self) -> bool:
        return any(member.reads_draft for member in self.members)

    @property
    def max_log_prob(self) -> float:
        return max(member.max_log_prob for member in self.members)

    @property
    def writes_paragraphs(self) -> bool:  # type: ignore[override]
        return self.members[0].writes_paragraphs

    @property
    def context_is_over_words(self) -> bool:
        return self.members[0].context_is_over_words

    @nn.nowrap
    def _each(self, method: str, separate: Sequence[list], *shared: PyTree) -> list:
        """Calls a method of each member with its own arguments, then the shared ones."""
        pairs = zip(self.members, *separate, strict=True)
        return [getattr(member, method)(*arguments, *shared) for member, *arguments in pairs]

    def encode(self, regions: Regions, seed: Seed | None) -> list:
        return self._each("encode", [], regions, seed)

    def with_draft(
        self, memory: list, draft: Int[Array, "images #rows steps"], is_target: bool
    ) -> list:
        return self._each("with_draft", [memory], draft, is_target)

    def initial_state(self, memory: list, shape: tuple[int, ...], steps: int) -> list:
        return self._each("initial_state", [memory], shape, steps)

    def step(
        self, memory: list, state: list, words: Words, position: Position, seed: Seed | None
    ) -> tuple[list, list, Weights]:
        results = self._each("step", [memory, state], words, position, seed)
        states, outputs, weights = zip(*results, strict=True)
        return list(states), list(outputs), weights[0]

    def unroll(self, memory: list, state: list, feed: Feed) -> tuple[list, list, Weights]:
        states, outputs, weights = zip(*self._each("unroll", [memory, state], feed), strict=True)
        return list(states), list(outputs), weights[0]

    def initial_paragraph(self, memory: list, shape: tuple[int, ...], sentences: int) -> list:
        return self._each("initial_paragraph", [memory], shape, sentences)

    def open_sentence(
        self, memory: list, paragraph: list, index: Position, steps: int
    ) -> tuple[list, list, Float[Array, "images rows 2"], Weights]:
        results = self._each("open_sentence", [memory, paragraph], index, steps)
        paragraphs, states, stops, weights = zip(*results, strict=True)
        stop = _log_mean([nn.log_softmax(logits.astype(jnp.float32)) for logits in stops])
        return list(paragraphs), list(states), stop, weights[0]

    def close_sentence(self, paragraph: list, state: list) -> list:
        return self._each("close_sentence", [paragraph, state])

    def log_probs(self, output: list) -> Float[Array, "*rows vocab_size"]:
        return _log_mean(self._each("log_probs", [output]))

    def logits(self, output: list) -> Float[Array, "*rows vocab_size"]:
        return self.log_probs(output)


def _log_mean(log_probs: list[Array]) -> Array:
    """Returns the logarithm of the mean of probabilities, from their logarithms."""
    return nn.logsumexp(jnp.stack(log_probs), axis=0) - math.log(len(log_probs))
