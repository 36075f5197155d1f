"""Photographs and charts inside a page."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from cavp_jax import files
from cavp_jax.errors import UserError
from cavp_jax.report.markup import Html, tag
from cavp_jax.vision.photos import open_photo

_CURVES = {
    "Word loss": ("word_loss", 1),
    "Reward": ("reward", 1),
    "Validation CIDEr, on the training tokenisation": ("val_cider", 100),
    "Learning rate": ("learning_rate", 1),
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

Log = Sequence[Mapping[str, Any]]  # Rows of metrics.jsonl.


def address(photo: Image.Image) -> str:
    content = io.BytesIO()
    photo.save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def labelled_thumbnail(key: str, path: files.PathLike | None) -> Html:
    """The image's key, under its photograph if that is still there."""
    try:
        photo = open_photo(path) if path else None
    except UserError:
        photo = None
    if photo is None:
        return tag("span", key)
    photo.thumbnail((200, 200))
    return tag("span", tag("img", src=address(photo), alt=key), key, class_="thumbnail")


def charts(logs: Mapping[str, Sequence[Log]]) -> Html:
    """A chart for each curve. The logs under one label share a colour."""
    figures = [_chart(title, logs, *curve) for title, curve in _CURVES.items()]
    return tag("div", figures if any(figures) else "Nothing has been logged.", class_="charts")


def _chart(title: str, logs: Mapping[str, Sequence[Log]], name: str, scale: float) -> Html:
    from matplotlib.figure import Figure  # It takes a second to import.
    from matplotlib.ticker import MaxNLocator

    figure, lines = Figure(figsize=(4.5, 2.4), layout="constrained"), {}
    axes = figure.subplots()
    for (label, own), colour in zip(logs.items(), _COLOURS * len(logs), strict=False):
        for log in own:
            rows = [row for row in log if np.isfinite(row.get(name, np.nan))]
            if rows:
                steps, values = [row["step"] for row in rows], [scale * row[name] for row in rows]
                (lines[label],) = axes.plot(
                    steps, values, color=colour, marker="." * (len(rows) < 50)
                )
    if not lines:
        return Html()
    axes.set(xlim=(0, None), xlabel="step", ylim=(0 if name == "learning_rate" else None, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.grid(alpha=0.3)
    for text in axes.legend(lines.values(), lines.keys(), fontsize=8).get_texts():
        text.set_parse_math(False)  # A $ in a run's name starts no formula.
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
    return tag("figure", tag("figcaption", title), tag("img", src=source, alt=title))
