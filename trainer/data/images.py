"""Class folders of images, decoded once into a pack of upright RGB squares."""

import io
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy
from PIL import Image, ImageOps

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import count, say
from kfp_trainjob.storage import parallel
from kfp_trainjob.storage.fingerprint import counts, walk
from kfp_trainjob.trainer.data import sources, splits
from kfp_trainjob.trainer.data.packs import Pack, Record, some

MAX_UNREADABLE = 0.05
_LOSSLESS_UP_TO = 96
_AT_A_TIME = 256
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm"}
_SUFFIXES |= {".pgm", ".avif", ".heic"}
_LAYOUT = "Give a folder for each class, either directly or under train, val and test."

Listed = list[tuple[int, str, str, Path]]  # Each file's part, class, name and path.


def pack(uri: str, side: int, seed: int) -> Pack:
    files, strays = _listed(sources.fetch(uri), uri)

    def read(warnings: list[str]) -> Iterator[Record]:
        say(f"Reading {count(len(files), 'image')}")
        threads = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)
        unreadable = []
        for start in range(0, len(files), _AT_A_TIME):
            chunk = files[start : start + _AT_A_TIME]
            squares = parallel.each(lambda each: _square(each[-1], side), chunk, threads=threads)
            for (part, label, name, _), square in zip(chunk, squares, strict=True):
                if square:
                    yield Record(part, label, name, square)
                else:
                    unreadable.append(name)
            if len(unreadable) > max(MAX_UNREADABLE * len(files), 1):
                raise UsageError(
                    f"Over {MAX_UNREADABLE:.0%} of the {len(files):,} images cannot be read.",
                    fix="Copy them again, convert them to JPEG or PNG, or remove them.",
                    evidence=some(unreadable),
                )
        for names, why in ((unreadable, "cannot be read"), (strays, "not in a class's folder")):
            if names:
                warnings.append(f"{count(len(names), 'image')} left out, {why}: {some(names)}.")

    return Pack(sources.stamp([each[-1] for each in files], side, strays), read, seed)


def _folders(folder: Path) -> list[Path]:
    found = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in found if path.is_dir() and counts(path.name))


def _inner(folder: Path) -> Path:
    """An archive often adds a folder around all the rest."""
    while len(inside := _folders(folder)) == 1 and _folders(inside[0]):
        folder = inside[0]
    return folder


def _listed(root: Path, uri: str) -> tuple[Listed, list[str]]:
    root = _inner(root)
    tops = {folder: splits.named(folder.name) for folder in _folders(root)}
    # A class may be called "train" too, but has no classes inside it.
    if any(part == splits.TRAIN and _folders(top) for top, part in tops.items()):
        homes = {_inner(top): part for top, part in tops.items() if part is not None}
    else:
        homes = {root: splits.TRAIN}
    files: Listed = []
    strays = []
    for path in sorted(path for path in walk(root) if path.suffix.lower() in _SUFFIXES):
        home = next((home for home in homes if path.parent.is_relative_to(home)), path.parent)
        name = unicodedata.normalize("NFC", path.relative_to(root).as_posix())
        name = name.encode(errors="replace").decode()
        if path.parent == home:
            strays.append(name)
        else:
            files.append(
                (homes[home], name.split("/")[len(home.parts) - len(root.parts)], name, path)
            )
    if not files:
        raise UsageError(f"{uri} has no class folders with images.", fix=_LAYOUT)
    return files, strays


def _square(path: Path, side: int) -> bytes | None:
    try:
        with Image.open(path) as opened:
            opened.draft("RGB", (side, side))
            square = ImageOps.fit(_as_rgb(ImageOps.exif_transpose(opened)), (side, side))
    except Exception:  # Pillow's decoders raise anything.
        return None
    packed = io.BytesIO()
    square.save(packed, "BMP" if side <= _LOSSLESS_UP_TO else "JPEG", quality=95, subsampling=0)
    return packed.getvalue()


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Converting 16 bits would turn all above 255 white.
        image = Image.fromarray((numpy.asarray(image) // 257).astype("uint8"))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
