"""Finds or fetches Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence)."""

import hashlib
import http.client
import shutil
import struct
import tempfile
import urllib.request
from pathlib import Path

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError, is_out_of_space
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.backends.base import mounted_path
from kfp_trainjob.trainer.data.builtin import debian, idx
from kfp_trainjob.trainer.runtime.cache import cached

CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
DEBIAN_PACKAGE = "dataset-fashion-mnist"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
)
# SHA-256 of the unpacked files, because Debian compresses them again.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_PREFIXES = {"train": "train", "test": "t10k"}
_MAX_DOWNLOAD_BYTES = 64 * 1024**2


def load(split: str, data_dir: str = "") -> tuple[bytes, bytes]:
    """Return the pixels and labels of the split "train" or "test"."""
    folder = locate(data_dir)
    images, labels = (
        _read(folder, f"{_PREFIXES[split]}-{kind}-ubyte", official=not data_dir)
        for kind in ("images-idx3", "labels-idx1")
    )
    if images.shape[1:] != (28, 28) or labels.shape != images.shape[:1] or not labels.values:
        raise UsageError(
            f"The {split} files in {folder} have the shapes {images.shape} and {labels.shape}.",
            fix="Give images of 28 by 28 pixels, and one label for each.",
        )
    if max(labels.values) >= len(CLASSES):
        raise UsageError(
            f"The {split} labels in {folder} go up to {max(labels.values)}.",
            fix=f"Number the classes from 0 to {len(CLASSES) - 1}.",
        )
    return images.values, labels.values


def check(data_dir: str = "") -> None:
    for split in _PREFIXES:
        load(split, data_dir)


def locate(data_dir: str = "") -> Path:
    if data_dir:
        location = uris.parse(data_dir)
        if location.scheme == "s3":
            raise UsageError("data_dir cannot be in S3.", fix="Give a folder or pvc://NAME/PATH.")
        return mounted_path(location)
    if all(idx.find(DEBIAN_FOLDER, name) for name in CHECKSUMS):
        return DEBIAN_FOLDER
    return cached("data/fashion-mnist", _fetch)


def _read(folder: Path, name: str, official: bool) -> idx.IdxArray:
    path = idx.find(folder, name)
    if not official:
        fix = "Copy the four Fashion-MNIST files there again, or leave data_dir empty."
    elif folder == DEBIAN_FOLDER:
        fix = f"Install {DEBIAN_PACKAGE} again."
    else:
        fix = f"Delete {folder}, and it is fetched again."
    if path is None:
        raise UsageError(f"There is no {name} or {name}.gz in {folder}.", fix=fix)
    array = idx.read(path, fix)
    # A given folder may hold other images on purpose, so only its structure is checked.
    if official:
        header = struct.pack(f">HBB{len(array.shape)}I", 0, 8, len(array.shape), *array.shape)
        if hashlib.sha256(header + array.values).hexdigest() != CHECKSUMS[name]:
            raise UsageError(f"{path} does not match its published checksum.", fix=fix)
    return array


def _fetch(folder: Path) -> None:
    problems = []
    for source in (*MIRRORS, DEBIAN_PACKAGE):
        logger.info(f"Fetching Fashion-MNIST (30 MB) from {source}")
        try:
            if source == DEBIAN_PACKAGE:
                _from_debian(folder)
            else:
                _download(source, folder)
            for name in CHECKSUMS:
                _read(folder, name, official=True)
        except (OSError, http.client.HTTPException, UsageError) as error:
            if is_out_of_space(error):
                raise
            why = error.message if isinstance(error, UsageError) else error
            problems.append(f"{source}: {why}")
        else:
            return
    raise UsageError(
        "Fashion-MNIST is not on this machine and could not be fetched.",
        fix="Put its four files in a folder, or on the storage PVC, and pass that as data_dir.",
        evidence="\n".join(problems),
    )


def _download(mirror: str, folder: Path) -> None:
    for name in CHECKSUMS:
        with urllib.request.urlopen(f"{mirror}/{name}.gz", timeout=20) as reply:
            (folder / f"{name}.gz").write_bytes(reply.read(_MAX_DOWNLOAD_BYTES))


def _from_debian(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = debian.unpack(DEBIAN_PACKAGE, Path(scratch))
        for path in (root / DEBIAN_FOLDER.relative_to("/")).iterdir():
            shutil.copyfile(path, folder / path.name)
