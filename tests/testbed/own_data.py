"""Writes small tables and folders of images, and reads back what a pack makes of them."""

import gzip
import json

import numpy
from PIL import Image

from kfp_trainjob.trainer.data.image import images
from kfp_trainjob.trainer.data.text import texts
from kfp_trainjob.trainer.data.text.columns import ColumnSettings


def table(path, tag, size, labels="ab", encoding="utf-8"):
    rows = "".join(f"{tag} {n},{labels[n % len(labels)]}\n" for n in range(size))
    content = f"text,label\n{rows}".encode(encoding)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def json_lines(path, record, size=40):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record(n)) + "\n" for n in range(size)))
    return path


def picture(path, number):
    """Write an 8x8 PNG of one colour, which `number_of` reads back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (number // 256, number % 256, 0)).save(path, "PNG")


def number_of(content):
    blue, green, red = numpy.frombuffer(content[-3:], "uint8").tolist()  # A BMP's last pixel.
    assert blue == 0
    return 256 * red + green


def folders(root, sizes):
    """`sizes` gives the number of images in each folder. No two images are the same."""
    homes = [name for name, size in sizes.items() for _ in range(size)]
    for number, name in enumerate(homes):
        picture(root / name / f"{number}.png", number)
    return root


def read_texts(path, task="classification", text="", label="", encoding=""):
    return texts.read_records(str(path), ColumnSettings(task, text, label), encoding)


def read_images(path, encoding=""):
    return images.read_records(str(path), 8, encoding)


def examples(records, parts=(0, 1, 2)):
    """Return the content and the class of each example in those splits."""
    rows = [row for row, part in enumerate(records.split_ids) if part in parts]
    return [(records.content(row), records.classes[records.labels[row]]) for row in rows]


def summary_of(records):
    return "\n".join(records.info.lines)
