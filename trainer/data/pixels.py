"""Turns an image file into an upright square, and that into the values which a model gets."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray
from PIL import Image, ImageOps

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.packs import Ranges

_LOSSLESS_UP_TO = 96
_KINDS = {"I": "integer", "F": "float"}
# Pillow keeps only the upper 8 bits of such an image.
_DEEP_COLOUR = "16-bit colour"
_LEAST_LEVELS = 64


@dataclass(frozen=True)
class Square:
    content: bytes
    kind: str = ""  # Empty for 8 bits.
    low: float = 0
    high: float = 0


def square(raw: bytes, side: int) -> Square | None:
    """Return None if the image cannot be read. One with more than 8 bits keeps its values."""
    try:
        with Image.open(io.BytesIO(raw)) as opened:
            is_deep = any(";16" in str(tile[3]) for tile in getattr(opened, "tile", ()))
            is_deep &= opened.format in ("PNG", "TIFF")
            opened.draft("RGB", (side, side))
            upright = ImageOps.exif_transpose(opened)
            if upright.mode[0] in _KINDS:
                return _deep_square(upright, side)
            content = rgb_square(upright, side)
            if is_deep:
                return Square(content, _DEEP_COLOUR, 0, numpy.asarray(upright.convert("RGB")).max())
            return Square(content)
    except Exception:  # Pillow's decoders raise anything.
        return None


def rgb_square(image: Image.Image, side: int) -> bytes:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    fitted, packed = ImageOps.fit(image.convert("RGB"), (side, side)), io.BytesIO()
    fitted.save(packed, "BMP" if side <= _LOSSLESS_UP_TO else "JPEG", quality=95, subsampling=0)
    return packed.getvalue()


def _deep_square(image: Image.Image, side: int) -> Square:
    values, kind = numpy.asarray(image).astype("float32"), _KINDS[image.mode[0]]
    finite = values[numpy.isfinite(values)]
    low, high = float(finite.min()), float(finite.max())
    whole = Image.fromarray(numpy.nan_to_num(values, nan=low, neginf=low, posinf=high))
    fitted = numpy.asarray(ImageOps.fit(whole, (side, side))).clip(low, high)
    stored, packed = fitted if kind == "float" else fitted.round().astype("int32"), io.BytesIO()
    Image.fromarray(stored).save(packed, "TIFF", compression="tiff_adobe_deflate")
    return Square(packed.getvalue(), kind, low, high)


def ranges_of(squares: Iterable[Square]) -> Ranges:
    """Return one range for all images of a kind, so that a dark image stays darker than others."""
    found: Ranges = {}
    for each in squares:
        low, high = found.get(each.kind, (0.0, float(each.high)))
        found[each.kind] = [min(low, each.low), max(high, float(each.high))]
    if _DEEP_COLOUR in found and found.pop(_DEEP_COLOUR)[1] < _LEAST_LEVELS:
        raise UsageError(
            "The 16-bit colour images use only their lower bits, and just the upper 8 can be read.",
            fix="Scale them to all 16 bits, or save them with 8 bits or as grey images.",
        )
    for kind, (low, high) in found.items():
        if kind == "integer":
            high = 2.0 ** max(int(max(high, 0)).bit_length(), 8) - 1
        else:
            high = next((full for full in (1.0, 255.0) if full / 2 <= high <= full), high)
        found[kind] = [low, high if high > low else low + 1]
    return found


def values(image: Image.Image, ranges: Ranges) -> NDArray[Any]:
    """Return a square's RGB values: bytes, or for a deeper image floats with its range as 0..1."""
    if image.mode not in _KINDS:
        return numpy.array(image)
    low, high = ranges[_KINDS[image.mode]]
    grey = (numpy.asarray(image, "float32") - low) / (high - low)
    return numpy.repeat(grey[..., None], 3, 2).astype("float32")
