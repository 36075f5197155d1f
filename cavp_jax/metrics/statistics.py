"""Describes captions by their length, vocabulary and novelty."""

from collections.abc import Collection, Iterable

from cavp_jax.data.text import BAD_ENDINGS, UNKNOWN, Units, tokenize


def sentences_of(texts: Iterable[str], units: Units) -> set[str]:
    """Returns the distinct texts, each as its tokens joined by spaces."""
    return {" ".join(tokenize(text, units)) for text in texts}


def caption_statistics(
    captions: Collection[str], units: Units, training: set[str] | None
) -> dict[str, float]:
    """Computes the statistics. `training` is `sentences_of` the training captions, if known."""
    tokens = [tokenize(caption, units) for caption in captions]
    used = {token for text in tokens for token in text} - {UNKNOWN.lower()}
    bad_endings = sum(not text or text[-1] in BAD_ENDINGS for text in tokens)
    found = {
        "Length": sum(map(len, tokens)) / len(tokens),
        "Vocabulary": len(used),
        "Bad endings %": 100 * bad_endings / len(tokens),
    }
    if training:
        new = sum(" ".join(text) not in training for text in tokens)
        found["Not in training %"] = 100 * new / len(tokens)
    return found
