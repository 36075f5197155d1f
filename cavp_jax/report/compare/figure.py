"""A figure for a paper: photographs, with a reference and each system's caption."""

import io
import itertools
import math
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
from cavp_jax.tables.sheets import Line

_GREY = "#555555"
_COLUMNS = 4
_PANEL = 1.75  # A photograph's room, in inches. Four fill a two-column page.
_LINE = 0.125  # Inches for a line of text.
_LETTERS = 29  # On a line.


def figure(
    rows_of_table: Sequence[Line],
    images: Sequence[str],
    references: Mapping[str, Sequence[str]],
    photos: Mapping[str, files.PathLike],
) -> bytes:
    """Returns a PDF of these images. `references` and `photos` are by image."""
    known = {image: references[image][0] for image in images if references.get(image)}
    writers = [("Reference", known, _GREY)] + [
        (name, marked_captions(system[0], images), colour)
        for (name, system, *_), colour in zip(rows_of_table, itertools.cycle(COLOURS))
    ]
    width = _LETTERS // (1 if rows_of_table[0].system[0].record["units"] == "words" else 2)
    texts = [
        [
            (line, colour)
            for name, captions, colour in writers
            if image in captions
            for line in textwrap.wrap(f"{name}: {captions[image]}", width)
        ]
        for image in images
    ]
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
