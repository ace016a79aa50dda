"""Turns an image file into an upright square, and that into the values which a model gets."""

import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy
from PIL import ExifTags, Image, ImageOps

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.data.record_cache import Ranges

TILE = 2048  # No intermediate copy has more than TILE**2 pixels.
_LOSSLESS_UP_TO = 96
_KINDS = {"I": "integer", "F": "float"}
# Pillow keeps only the upper 8 bits of such an image.
_DEEP_COLOUR = "16-bit colour"
_LEAST_LEVELS = 64


@dataclass(frozen=True)
class Square:
    content: bytes
    kind: str = ""  # It is empty for an 8-bit image.
    low: float = 0
    high: float = 0


def square(image: Image.Image, side: int) -> Square:
    """Decode an image that was just opened. One with more than 8 bits keeps its values."""
    is_deep = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    is_deep &= image.format in ("PNG", "TIFF")
    image.load()
    if image.mode[0] in _KINDS:
        return _deep_square(image, side)
    content = encoded(_fitted(image, side, on_white))
    if is_deep:
        high = max(numpy.asarray(tile.convert("RGB")).max() for tile in _tiles(image))
        return Square(content, _DEEP_COLOUR, 0, high)
    return Square(content)


def on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def encoded(fitted: Image.Image) -> bytes:
    buffer, kind = io.BytesIO(), "BMP" if fitted.width <= _LOSSLESS_UP_TO else "JPEG"
    fitted.save(buffer, kind, quality=95, subsampling=0)
    return buffer.getvalue()


def _deep_square(image: Image.Image, side: int) -> Square:
    kind, ends = _KINDS[image.mode[0]], []
    for values in (numpy.asarray(tile).astype("float32") for tile in _tiles(image)):
        if (finite := values[numpy.isfinite(values)]).size:
            ends += [float(finite.min()), float(finite.max())]
    low, high = min(ends), max(ends)

    def as_floats(part: Image.Image) -> Image.Image:
        values = numpy.asarray(part).astype("float32")
        return Image.fromarray(numpy.nan_to_num(values, nan=low, neginf=low, posinf=high))

    fitted = numpy.asarray(_fitted(image, side, as_floats)).clip(low, high)
    stored, buffer = fitted if kind == "float" else fitted.round().astype("int32"), io.BytesIO()
    Image.fromarray(stored).save(buffer, "TIFF", compression="tiff_adobe_deflate")
    return Square(buffer.getvalue(), kind, low, high)


def _tiles(image: Image.Image) -> Iterator[Image.Image]:
    width, height = image.size
    for y, x in itertools.product(range(0, height, TILE), range(0, width, TILE)):
        yield image.crop((x, y, min(x + TILE, width), min(y + TILE, height)))


def _fitted(
    image: Image.Image, side: int, convert: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    """Return the upright middle square. A large image is converted a strip at a time."""
    width, height = image.size
    if width * height <= TILE**2:
        return ImageOps.fit(convert(ImageOps.exif_transpose(image)), (side, side))
    # These are Pillow's own two passes, first along the rows and then down the columns.
    edge = min(width, height)
    x, y = (width - edge) / 2, (height - edge) / 2
    reach = 2 * max(edge / side, 1) + 1  # This is the radius of the bicubic filter.
    left, right = max(int(x - reach), 0), min(math.ceil(x + edge + reach), width)
    top, bottom = max(int(y - reach), 0), min(math.ceil(y + edge + reach), height)
    narrow = Image.new(convert(image.crop((0, 0, 1, 1))).mode, (side, bottom - top))
    rows = max(TILE**2 // (right - left), 1)
    for start in range(top, bottom, rows):
        strip = convert(image.crop((left, start, right, min(start + rows, bottom))))
        box = (x - left, 0, x - left + edge, strip.height)
        narrow.paste(strip.resize((side, strip.height), box=box), (0, start - top))
    fitted = narrow.resize((side, side), box=(0, y - top, side, y - top + edge))
    orientation = ExifTags.Base.Orientation
    fitted.getexif()[orientation] = image.getexif().get(orientation, 1)
    return ImageOps.exif_transpose(fitted)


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


def values(image: Image.Image, ranges: Ranges) -> Array:
    """Return a square's RGB values as bytes, or as floats in 0..1 for an image with over 8 bits."""
    if image.mode not in _KINDS:
        return numpy.array(image)
    low, high = ranges[_KINDS[image.mode]]
    grey = (numpy.asarray(image, "float32") - low) / (high - low)
    return numpy.repeat(grey[..., None], 3, 2).astype("float32")
