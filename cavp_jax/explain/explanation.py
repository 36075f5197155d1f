"""Explained captions, to save or to show in a notebook."""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Sequence

from etils import epath

from cavp_jax import files
from cavp_jax.errors import UserError
from cavp_jax.explain.attention import ExplainedCaption
from cavp_jax.explain.page import page

_MOST_PHOTOS = {"html": 500, "png": 20, "svg": 20}
_TAIL = {"png": 12, "svg": 1}  # The bytes that follow a signature: the last chunk, or a new line.


def output_kind(path: files.PathLike, photos: int) -> str:
    """Returns the path's suffix, or refuses one that cannot hold so many photographs."""
    kind = os.fspath(path).rpartition(".")[2].lower()
    if kind not in _MOST_PHOTOS:
        raise UserError(f"{path} must end in .html, .png or .svg.")
    if photos > _MOST_PHOTOS[kind]:
        raise UserError(
            f"{photos:,} photographs are over the limit of {_MOST_PHOTOS[kind]} for one .{kind} "
            "file. Give fewer."
        )
    return kind


def _signed(figure: bytes, kind: str) -> bytes:
    """Returns a figure with a digest of itself, in a comment or in a PNG file's chunk of text."""
    digest = hashlib.sha256(figure).hexdigest().encode()
    signature = b"<!-- cavp-jax %s -->" % digest
    if kind == "png":
        chunk = b"tEXtcavp-jax\0" + digest
        signature = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return figure[: -_TAIL[kind]] + signature + figure[-_TAIL[kind] :]


def _is_our_figure(path: epath.Path, kind: str) -> bool:
    content = path.read_bytes() if path.exists() and not path.is_dir() else b""
    figure = content[: -_TAIL[kind] - len(_signed(b"", kind))] + content[-_TAIL[kind] :]
    return content == _signed(figure, kind)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `Captioner.explain` returns. A notebook shows it as a figure."""

    explained: Sequence[ExplainedCaption] = dataclasses.field(repr=False)

    @property
    def captions(self) -> list[str]:
        return [photo.caption for photo in self.explained]

    def save(self, path: files.PathLike) -> None:
        """Writes a page or a figure, as the suffix says: .html, .png or .svg.

        It replaces an explanation that was saved there and has not been edited, but no other file.
        """
        kind = output_kind(path, len(self.explained))
        content = self._render(kind)
        if kind == "html":
            files.write_output(path, content)
        elif _is_our_figure(epath.Path(path), kind):
            target = path if files.is_remote(path) else os.path.realpath(path)
            files.write_bytes(target, _signed(content, kind))
        else:
            files.write_output(path, _signed(content, kind))

    def _repr_png_(self) -> bytes:
        return self._render(output_kind("a notebook's.png", len(self.explained)))

    def _render(self, kind: str) -> bytes:
        if kind == "html":
            return page(self.explained)
        from cavp_jax.explain.figure import figure  # Matplotlib takes a second to import.

        return figure(self.explained, kind)
