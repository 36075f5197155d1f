"""The comparison as a figure for a paper: photographs, with each system's caption beneath."""

import io
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager

from cavp_jax import files
from cavp_jax.errors import UserError
from cavp_jax.report.captions import marked_captions
from cavp_jax.report.pictures import COLOURS, thumbnail
from cavp_jax.tables.systems import Trial

_COLUMNS = 4
_PANEL = 1.75  # A photograph's room, in inches. Four fill a two-column page.
_LINE = 0.125  # Inches for a line of text.
_LETTERS = 29  # On a line.


def figure(
    trials: Sequence[Trial], images: Sequence[str], photos: Mapping[str, files.PathLike]
) -> bytes:
    """Returns a PDF of these images. `photos` has each image's photograph."""
    names = [os.path.basename(trial.name).removesuffix(".json") for trial in trials]
    if len(set(names)) < len(names):
        names = [trial.name for trial in trials]
    captions = [marked_captions(trial, images) for trial in trials]
    width = _LETTERS if trials[0].record["units"] == "words" else _LETTERS // 2
    texts = [_lines(names, [texts[image] for texts in captions], width) for image in images]
    text_height = _LINE * (max(map(len, texts)) + 1)
    columns = min(len(images), _COLUMNS)
    rows = math.ceil(len(images) / columns)
    cjk_fonts = sorted({font.name for font in fontManager.ttflist if "CJK" in font.name})
    style: Any = {
        "font.family": ["DejaVu Sans", *cjk_fonts],
        "font.size": 7,
        "pdf.fonttype": 42,  # Many publishers refuse Matplotlib's default, Type 3.
        "text.parse_math": False,
        "text.usetex": False,
    }
    with matplotlib.rc_context(style):
        canvas = Figure((columns * _PANEL, rows * (_PANEL + text_height)))
        heights = [_PANEL, text_height] * rows
        grid = canvas.add_gridspec(2 * rows, columns, height_ratios=heights, wspace=0.06, hspace=0)
        grid.update(left=0, right=1, bottom=0, top=1)
        for index, (image, lines) in enumerate(zip(images, texts, strict=True)):
            photo = thumbnail(photos.get(image), 800)
            if photo is None:
                raise UserError(
                    f"There is no photograph of {image}. Give its folder with --images."
                )
            row, column = divmod(index, columns)
            above, below = (canvas.add_subplot(grid[2 * row + i, column]) for i in (0, 1))
            above.imshow(photo, interpolation="none")
            above.set_anchor("SW")
            below.set_ylim(text_height / _LINE, 0)
            for number, (line, colour) in enumerate(lines):
                below.text(0, number + 1.2, line, color=colour)
            above.set_axis_off()
            below.set_axis_off()
        content = io.BytesIO()
        canvas.savefig(content, format="pdf", bbox_inches="tight", pad_inches=0.02)
    return content.getvalue()


def _lines(names: Sequence[str], captions: Sequence[str], width: int) -> list[tuple[str, str]]:
    """Returns the lines under one photograph, each with its system's colour."""
    return [
        (line, COLOURS[index % len(COLOURS)])
        for index, (name, caption) in enumerate(zip(names, captions, strict=True))
        for line in textwrap.wrap(f"{name}: {caption}", width)
    ]
