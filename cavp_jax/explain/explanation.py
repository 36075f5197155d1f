"""Explained captions, to save or to show in a notebook."""

import dataclasses
import os
from collections.abc import Sequence

from cavp_jax import files
from cavp_jax.errors import UserError
from cavp_jax.explain.attention import ExplainedCaption
from cavp_jax.explain.page import page

_MOST_PHOTOS = {"html": 500, "png": 20, "svg": 20, "pdf": 20}


def output_kind(path: files.PathLike, photos: int) -> str:
    """Returns the path's suffix, or refuses one that cannot hold so many photographs."""
    kind = os.fspath(path).rpartition(".")[2].lower()
    if kind not in _MOST_PHOTOS:
        raise UserError(f"{path} must end in .html, .png, .svg or .pdf.")
    if photos > _MOST_PHOTOS[kind]:
        raise UserError(
            f"{photos:,} photographs are over the limit of {_MOST_PHOTOS[kind]} for one .{kind} "
            "file. Give fewer."
        )
    return kind


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `Captioner.explain` returns. A notebook shows it as a figure."""

    explained: Sequence[ExplainedCaption] = dataclasses.field(repr=False)

    @property
    def captions(self) -> list[str]:
        return [photo.caption for photo in self.explained]

    def save(self, path: files.PathLike) -> None:
        """Writes a page or a figure, as the suffix says: .html, .png, .svg or .pdf.

        It replaces an explanation that was saved there and has not been edited, but no other file.
        """
        kind = output_kind(path, len(self.explained))
        files.write_output(path, self._render(kind))

    def _repr_png_(self) -> bytes:
        return self._render(output_kind("a notebook's.png", len(self.explained)))

    def _render(self, kind: str) -> bytes:
        if kind == "html":
            return page(self.explained)
        from cavp_jax.explain.figure import figure  # Matplotlib takes a second to import.

        return figure(self.explained, kind)
