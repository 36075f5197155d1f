"""Metrics, for `--metrics` and `config.evaluation.metrics`."""

import pathlib

from PIL import Image


def length_ratio(candidates: list[str], references: list[list[str]]) -> list[float]:
    """Returns each caption's number of words, over that of its shortest reference."""
    shortest = [min(len(text.split()) for text in texts) for texts in references]
    return [len(text.split()) / words for text, words in zip(candidates, shortest, strict=True)]


def no_colour_in_grey(
    candidates: list[str], references: list[list[str]], photos: list[pathlib.Path]
) -> list[float]:
    """Gives 0 to a caption that names a colour in a grey photograph, and 1 to any other."""
    scores = []
    for text, path in zip(candidates, photos, strict=True):
        with Image.open(path) as photo:
            is_grey = photo.mode == "L"
        names_colour = bool({"red", "green", "blue", "yellow"} & set(text.lower().split()))
        scores.append(0.0 if is_grey and names_colour else 1.0)
    return scores
