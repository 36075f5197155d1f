"""Generated scenes for the demos: objects with attributes, in relation to one another.

A region's features encode its object's kind, colour, size and place, plus noise. Captions name
the two large objects and how they stand; paragraphs give a sentence to each large object. Small
objects are clutter. The scenes are written as ordinary caption and feature files.
"""

import json
import pathlib
import tempfile
from typing import NamedTuple

import h5py
import numpy as np

from cavp_jax.data.captions import Caption, Entry
from cavp_jax.data.feature_files import read_features
from cavp_jax.data.prepare import prepare
from cavp_jax.files import PathLike

KINDS = "cat dog bird horse car boat chair table ball kite lamp vase".split()
COLOURS = "red green blue yellow black white".split()
PLACES = ["on the far left", "on the left", "in the middle", "on the right", "on the far right"]
WIDTH = 64
REGIONS, WORDS = 7, 30  # At most, and about.


class Thing(NamedTuple):
    kind: int
    colour: int
    column: int
    row: int
    large: bool

    def name(self, random: np.random.RandomState, plain: float) -> str:
        colour = "" if random.rand() < plain else f"{COLOURS[self.colour]} "
        return f"a {colour}{KINDS[self.kind]}"


def _scene(random: np.random.RandomState, large: int) -> list[Thing]:
    """The large objects first, from left to right."""
    columns = [*sorted(random.choice(len(PLACES), large, replace=False))]
    columns += [*random.randint(len(PLACES), size=random.randint(1, 4))]
    kinds = random.choice(len(KINDS), len(columns), replace=False)
    return [
        Thing(kind, random.randint(len(COLOURS)), column, random.randint(2), i < large)
        for i, (kind, column) in enumerate(zip(kinds, columns, strict=True))
    ]


def _caption(random: np.random.RandomState, things: list[Thing]) -> str:
    a, b = things[:2] if random.rand() < 0.8 else things[1::-1]
    relation = "beside" if a.row == b.row else "above" if a.row < b.row else "below"
    opening = random.choice(["", "", "there is ", "a picture of "])
    return f"{opening}{a.name(random, 0.3)} {relation} {b.name(random, 0.3)}.".capitalize()


def _paragraph(random: np.random.RandomState, things: list[Thing]) -> str:
    sentences = (
        f"{thing.name(random, 0.05)} is {('high', 'low')[thing.row]} {PLACES[thing.column]}."
        for thing in things
        if thing.large
    )
    return " ".join(sentence.capitalize() for sentence in sentences)


def split_of(index: int) -> str:
    return {0: "val", 1: "test"}.get(index % 10, "train")


def write_scenes(
    folder: pathlib.Path, images: int, paragraphs: bool = False, seed: int = 0
) -> dict[str, Entry]:
    """Writes captions.json and features.h5. A tenth of the scenes are val, and a tenth test."""
    random, records, entries = np.random.RandomState(seed), [], {}
    codes = [random.randn(n, WIDTH) for n in (len(KINDS), len(COLOURS), len(PLACES), 2, 2)]
    with h5py.File(folder / "features.h5", "w") as h5:
        for index in range(images):
            things = _scene(random, random.randint(1, 5) if paragraphs else 2)
            describe, count = (_paragraph, 1) if paragraphs else (_caption, random.randint(4, 7))
            key, split = f"scene{index:05}", split_of(index)
            captions = [describe(random, things) for _ in range(count)]
            records.append({"image": key, "split": split, "caption": captions})
            entries[key] = Entry(key, [*map(Caption, captions)], split)
            traits = np.array(things)[random.permutation(len(things))]
            values = sum(code[column] for code, column in zip(codes, traits.T, strict=True))
            h5[f"{key}_features"] = np.float16(values + 0.5 * random.randn(len(traits), WIDTH))
            centres = (traits[:, 2:4] + 0.5) / (len(PLACES), 2)
            half = np.where(traits[:, 4:], 0.1, 0.03)
            h5[f"{key}_boxes"] = np.float32(np.hstack([centres - half, centres + half]))
    (folder / "captions.json").write_text(json.dumps(records))
    return entries


def prepare_scenes(out: PathLike, images: int, paragraphs: bool) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        entries = write_scenes(folder, images, paragraphs)
        prepare(entries, read_features([folder / "features.h5"]), out, paragraphs=paragraphs)
