"""From `config.decode` to a decoder."""

from cavp_jax import plugins
from cavp_jax.data.codec import Limits
from cavp_jax.data.text import BAD_ENDINGS, Vocabulary
from cavp_jax.decoding.beam import Beam
from cavp_jax.decoding.constraints import Constraint, Constraints
from cavp_jax.decoding.generate import Decoder, Sampling
from cavp_jax.errors import UserError
from cavp_jax.settings import Decode


def make_decoder(
    decode: Decode, vocabulary: Vocabulary, limits: Limits, n_best: int = 1
) -> Decoder:
    """Builds the search that `decode` describes, for keeping `n_best` captions of each image."""
    strategy = _strategy(decode, n_best)
    suppress = decode.unknown == "suppress"
    if decode.unknown == "auto":
        suppress = isinstance(strategy, Beam)
    endings = tuple(vocabulary.index[word] for word in BAD_ENDINGS if word in vocabulary.index)
    constraints = Constraints(
        banned=(vocabulary.unknown,) if suppress and vocabulary.unknown else (),
        bad_endings=endings if decode.block_bad_endings else (),
        block_trigrams=decode.block_trigrams,
        others=tuple(_constraint(name, decode, vocabulary) for name in decode.constraints),
        min_words=decode.min_words,
    )
    return Decoder(limits.words, strategy, constraints, max(limits.sentences, 1))


def _strategy(decode: Decode, n_best: int) -> Beam | Sampling | None:
    """Chooses sampling, beam search or, as None, greedy decoding."""
    if decode.sample:
        return Sampling(n_best, decode.temperature, decode.top_k, decode.top_p)
    if decode.beam % decode.groups:
        raise UserError(
            f"A beam of {decode.beam} cannot be split into {decode.groups} groups. Change either."
        )
    if n_best > decode.beam:
        raise UserError(f"The {n_best} best captions need a beam at least as large, or sampling.")
    if decode.beam == 1:
        return None
    rows = decode.beam if decode.fit_weight else n_best  # A `Ranker` chooses among all the beams.
    return Beam(decode.beam, rows, decode.length_penalty, decode.groups, decode.diversity)


def _constraint(name: str, decode: Decode, vocabulary: Vocabulary) -> Constraint:
    kind = plugins.load_class(name, "decode.constraints", Constraint)
    if kind.forbidden is Constraint.forbidden:
        raise UserError(f"config.decode.constraints: {name} lacks the method forbidden.")
    return plugins.configured(kind, decode)(vocabulary.words)
