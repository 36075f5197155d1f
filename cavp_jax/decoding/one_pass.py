"""Training on the model's own words, in one forward pass.

Self-critical training and scheduled sampling both feed the model words that it has just drawn. The
loop that draws them is differentiated itself, so that nothing is read a second time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from cavp_jax.decoding.generate import Decoder, Sampling, paragraph_loop, read_captions
from cavp_jax.decoding.rollout import Choice, Sample, Scores, takes_own_word
from cavp_jax.decoding.sentence import (
    Captions,
    DecoderOutputs,
    SentenceResult,
    Start,
    Tokens,
    make_feed,
    start_sentence,
)
from cavp_jax.models import fast
from cavp_jax.models.bound import Bound
from cavp_jax.models.protocol import Memory, Position, State
from cavp_jax.models.seeds import Seed, split_seed

Live = Bool[Array, "images rows"]
# From a position's logits and the words so far, to the next words and the rows that go on.
Choose = Callable[[Scores, Tokens, Position], tuple[Choice, Live]]


class _Carry(NamedTuple):
    state: State
    words: Choice
    live: Live
    tokens: Tokens


def _unroll(model: Bound, start: Start, steps: int, choose: Choose) -> SentenceResult:
    """Feeds the model the words that `choose` picks, and keeps its outputs and logits."""
    frozen = model.without_gradient()
    tokens = jnp.zeros((*start.live.shape, steps), jnp.int32)
    # The steps come first. Made here, the seeds need not be made again in the backward loop.
    seeds = make_feed(tokens, tokens != 0, start.seed).seed

    def advance(now: _Carry, place: tuple[Position, Seed | None]) -> tuple[_Carry, DecoderOutputs]:
        position, seed = place
        live_only = model.with_row_mask(now.live)
        if model.model.defines("recur"):
            inputs = _embed(live_only, start.memory, now.words, seed, seeds)
            state, output, weights = live_only.recur(start.memory, now.state, inputs, *place)
        else:
            state, output, weights = live_only.step(start.memory, now.state, now.words, *place)
        # `known_logits` gives these their gradient, after the loop.
        with fast.using(next_tap=None):
            logits = frozen.with_row_mask(now.live).logits(jax.lax.stop_gradient(output))
        logits = fast.to_compute_dtype(logits)
        words, live = choose(logits.astype(jnp.float32), now.tokens, position)
        words = jnp.where(now.live, words, 0)
        tokens = now.tokens.at[..., position].set(words)
        return _Carry(state, words, now.live & live, tokens), DecoderOutputs(
            output, weights, logits=logits
        )

    first = _Carry(start.state, tokens[..., 0], start.live, tokens)
    with model.context():
        last, outputs = fast.scan(advance, first, (jnp.arange(steps), seeds))
    return SentenceResult(last.tokens, 0.0, last.state, outputs)


def _embed(
    model: Bound, memory: Memory, words: Choice, seed: Seed | None, all_seeds: Seed | None
) -> PyTree:
    """Embeds one position's words. Their gradient is taken after the loop, for all at once."""
    with fast.using(next_tap=None):
        inputs = model.without_gradient().embed(jax.lax.stop_gradient(memory), words, seed)
    parts, structure = jax.tree.flatten(inputs)
    unbound = dataclasses.replace(model, variables=None)
    for index, part in enumerate(parts):
        if jnp.issubdtype(part.dtype, jnp.floating):
            gradient = functools.partial(_embedding_gradient, unbound, index)
            _, record = fast.deferred((model.variables, memory, all_seeds), gradient)
            parts[index] = record(words.astype(jnp.float32), part)  # Only floats are recorded.
    return jax.tree.unflatten(structure, parts)


def _embedding_gradient(
    unbound: Bound,
    index: int,
    constants: tuple,
    words: Float[Array, "steps images rows"],
    dy: Array,
) -> tuple:
    """Returns the gradient that reaches `_embed`'s constants through one part of its result."""
    live = dy.reshape(*words.shape, -1).any(-1)

    def part(constants: tuple) -> Array:
        variables, memory, seeds = constants
        model = dataclasses.replace(unbound, variables=variables, row_mask=live)
        return jax.tree.leaves(model.embed(memory, words.astype(jnp.int32), seeds))[index]

    return jax.vjp(part, constants)[1](dy)[0]


def sample(
    model: Bound,
    memory: Memory,
    live: Bool[Array, " images"],
    decoder: Decoder,
    seed: Seed,
    after: Captions | None = None,
) -> tuple[Captions, DecoderOutputs]:
    """Returns what `decode` samples with dropout on, and what `teacher_force` makes of that."""
    strategy = decoder.strategy
    assert isinstance(strategy, Sampling)
    seeds = split_seed(seed, strategy.rows)
    assert seeds is not None
    rows_live = jnp.broadcast_to(live[:, None], seeds.shape)

    def write(start: Start, index: Position, earlier: Array | None) -> SentenceResult:
        draw = strategy.for_sentence(seeds, index)

        def choose(logits: Scores, tokens: Tokens, position: Position) -> tuple[Choice, Live]:
            words = draw(decoder.constraints(logits, tokens, position, earlier), position)
            return words, words != 0

        return _unroll(model, start, decoder.steps, choose)

    if model.model.writes_paragraphs:
        return paragraph_loop(model, memory, write, decoder, seeds, after, strategy.rows).unroll(
            rows_live
        )
    written = write(
        start_sentence(model, memory, rows_live, decoder.steps, seeds), jnp.int32(0), None
    )
    assert written.outputs is not None
    return Captions(written.tokens, rows_live), written.outputs


def scheduled_sampling(
    model: Bound, memory: Memory, truth: Captions, seed: Seed, probability: Float[Array, ""]
) -> DecoderOutputs:
    """Teacher-forces captions, with each word replaced by the model's own with `probability`."""

    def read(start: Start, targets: Tokens) -> SentenceResult:
        seeds = start.seed
        assert seeds is not None

        def choose(logits: Scores, tokens: Tokens, position: Position) -> tuple[Choice, Live]:
            right = targets[..., position]
            goes_on = right != 0
            replace = goes_on & takes_own_word(seeds, position, probability)
            return jnp.where(replace, Sample(seeds)(logits, position), right), goes_on

        return _unroll(model, start, targets.shape[-1], choose)

    return read_captions(model, memory, truth, seed, read)


@jax.custom_jvp
def known_logits(known: Array, recomputed: Array) -> Array:
    """Returns the logits that the loop kept, with the gradient of the same logits `recomputed`.

    Nothing reads the value of `recomputed`, so the compiler drops the product that makes it.
    """
    return known


known_logits.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
