"""Resizing a photograph for a backbone, as the image processor that was published with it does.

A `FeatureSpec` names its method, so none of these may change once data has been made with it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image
from PIL.Image import Resampling

_SIDE_BEFORE_CROP = 256
_LONGEST_SIDE = 1333
_PADDED_SIDES = (800, 1088, 1344)  # They hold square, 4:3 and longer photographs.
_SMALL_SQUARE = 640
_SIDE_BEFORE_TILES = 2048


class Canvas(NamedTuple):
    """A photograph that is ready for a backbone."""

    pixels: UInt8[np.ndarray, "height width channels"]  # A fourth channel is 0 in the padding.
    window: tuple[float, ...] = (0.0, 0.0, 1.0, 1.0)  # The part shown: x1, y1, x2, y2.


def _squeeze(photo: Image.Image, side: int, resample: Resampling) -> Canvas:
    """Resizes the whole photograph to a square, as SigLIP's processor does."""
    return Canvas(np.asarray(photo.resize((side, side), resample).convert("RGBA")))


def _one_tile(photo: Image.Image, side: int) -> Canvas:
    """Resizes twice, to a square in the end, as SmolVLM's processor does if it does not split."""
    aspect = photo.width / photo.height
    short = int(_SIDE_BEFORE_TILES / aspect if aspect >= 1 else _SIDE_BEFORE_TILES * aspect)
    sides = _SIDE_BEFORE_TILES, max(short + short % 2, 1)
    large = photo.resize(sides if aspect >= 1 else sides[::-1], Resampling.LANCZOS)
    return _squeeze(large, side, Resampling.LANCZOS)


def _centre_crop(photo: Image.Image, side: int) -> Canvas:
    """Resizes the shorter side to 256 and cuts out the centre, as DINOv2's processor does."""
    width, height = (int(_SIDE_BEFORE_CROP * length / min(photo.size)) for length in photo.size)
    left = (width - side) // 2
    top = (height - side) // 2
    box = left, top, left + side, top + side
    window = np.array(box) / (width, height, width, height)
    if max(width, height) <= 100 * _SIDE_BEFORE_CROP:
        square = photo.resize((width, height), Resampling.BICUBIC).crop(box)
    else:  # All of so thin a strip could fill the memory. This differs only by rounding.
        square = photo.resize((side, side), Resampling.BICUBIC, tuple(window * (2 * photo.size)))
    return Canvas(np.asarray(square.convert("RGBA")), tuple(window))


def _shorter_side(photo: Image.Image, side: int) -> Canvas:
    """Resizes the shorter side to `side` and the longer to 1,333 at most, as DETR's does."""
    short, long = sorted(photo.size)
    exact = min(side, _LONGEST_SIDE * short / long)
    sides = max(1, round(exact)), int(exact * long / short)
    if short == round(exact) and long <= _PADDED_SIDES[-1]:  # It is left as it is.
        sides = short, long
    width, height = sides if photo.width <= photo.height else sides[::-1]
    padded = [min(n for n in _PADDED_SIDES if n >= side) for side in (width, height)]
    return _pad(photo.resize((width, height), Resampling.BILINEAR), *padded)


def _longer_side(photo: Image.Image, side: int) -> Canvas:
    """Fits the photograph into 640 × 640 whatever `side` is, for DETR data that names no method."""
    width, height = (max(1, round(side * _SMALL_SQUARE / max(photo.size))) for side in photo.size)
    return _pad(photo.resize((width, height), Resampling.BILINEAR), _SMALL_SQUARE, _SMALL_SQUARE)


def _pad(photo: Image.Image, width: int, height: int) -> Canvas:
    padded = Image.new("RGBA", (width, height))
    padded.paste(photo)
    return Canvas(np.asarray(padded))


METHODS: dict[str, Callable[[Image.Image, int], Canvas]] = {
    "bicubic": functools.partial(_squeeze, resample=Resampling.BICUBIC),
    "bilinear": functools.partial(_squeeze, resample=Resampling.BILINEAR),
    "one-tile": _one_tile,
    "centre-crop": _centre_crop,
    "shorter-side": _shorter_side,
    "longer-side": _longer_side,
}
