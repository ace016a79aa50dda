"""Folders of images as people have them."""

import io
import os
import shutil
import struct
import tarfile
import zipfile
import zlib

import numpy
import pytest
from PIL import Image

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data.image import images, pixels
from kfp_trainjob.trainer.data.splits import TEST, TRAIN, VALIDATION
from messages import assert_line, refused
from testbed import pictures
from testbed.own_data import examples, folders, picture, read_images, summary_of


@pytest.fixture
def folder(small_data, tmp_path):
    return pictures.write(small_data, tmp_path / "own" / "set", 10)


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_a_messy_folder_and_its_archive_are_the_same_data(form, folder, tmp_path, capsys):
    records = images.read_records(str(folder), 28)
    records.check_and_log("image")
    assert (records.classes, len(records.labels)) == (["bag", "pantalón", "sneaker"], 30)
    assert_line(capsys.readouterr().err, "1 image", "bag/broken.jpg")
    archive = shutil.make_archive(str(tmp_path / "a"), form, folder.parent)
    assert images.read_records(archive, 28).info.digest == records.info.digest


@pytest.mark.parametrize("form", pictures.FORMS, ids=lambda form: form[0])
def test_every_form_of_an_image_is_read_upright_and_in_its_own_shades(form, tmp_path):
    suffix, change, options = form
    original = Image.linear_gradient("L").resize((28, 28))
    (tmp_path / "a").mkdir()
    change(original).save(tmp_path / "a" / f"one{suffix}", **options)
    read = Image.open(io.BytesIO(images.read_records(str(tmp_path), 28).content(0)))
    assert abs(numpy.asarray(read, float) - numpy.asarray(original)[..., None]).mean() < 5


def test_too_many_unreadable_images_stop_the_run(folder):
    for path in list((folder / "bag").glob("*.JPG")):
        path.write_bytes(path.read_bytes()[:700])
    with refused(UsageError, "5%", 31, "bag/1é.JPG"):
        images.read_records(str(folder), 28)


def test_a_class_does_not_vanish_because_it_cannot_be_read(tmp_path):
    folders(tmp_path, {"ok": 20, "worn": 20})
    (tmp_path / "cracked").mkdir()
    (tmp_path / "cracked/0.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with refused(UsageError, "cracked", "cracked/0.heic"):
        read_images(tmp_path)


def test_an_image_needs_no_suffix_and_all_else_is_counted(tmp_path):
    folders(tmp_path, {"a": 20, "b": 20, "": 1})
    for path in list(tmp_path.glob("a/*")):
        path.rename(path.with_name(f"download({path.stem})"))
    for name in "ab":
        (tmp_path / name / "gone.png").symlink_to(tmp_path / "nowhere.png")
    (tmp_path / "a/notes.txt").write_text("No image.")
    records = read_images(tmp_path)
    assert (len(examples(records)), records.info.left_out) == (40, {"image": 3, "file": 1})
    assert_line(summary_of(records), "a/gone.png", "b/gone.png")


def test_links_in_a_tar_file_are_its_images_too(tmp_path):
    root = folders(tmp_path / "set", {"a": 3, "b": 3})
    os.link(root / "a/0.png", root / "a/hard.png")
    (root / "a/soft.png").symlink_to("1.png")
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        tar.add(root, "set")
    assert len(examples(read_images(tmp_path / "set.tar"))) == 8


@pytest.mark.parametrize(
    ("homes", "learnt", "tested"),
    [
        ("A a B b", "A a B b", "A a B b"),
        ("1 1.0 car train", "1 1.0 car train", "1 1.0 car train"),
        ("train/car train/test", "car test", "car test"),
        ("Train/cat Train/dog valid/Cat", "cat dog", "cat"),
        ("train/A train/a test/a", "A a", "a"),
        ("cat dog test/cat test/dog", "cat dog", "cat dog"),
        ("data/cat data/dog test/dog", "cat dog", "dog"),
        ("train/cat december/cat december/dog test/cat/more", "cat dog", "cat"),
        ("seg_train/seg_train/cat seg_train/seg_train/dog seg_test/x/dog", "cat dog", "dog"),
        ("train/cat train/dog val/dog test/unknown", "cat dog", "dog"),
        ("train/cat train/dog val/dog test", "cat dog", "dog"),
    ],
)
def test_the_folders_give_the_classes_and_the_splits(homes, learnt, tested, tmp_path):
    if "A" in homes and (tmp_path.parent / tmp_path.name.upper()).exists():
        pytest.skip("This file system does not tell A from a.")
    records = read_images(folders(tmp_path, dict.fromkeys(homes.split(), 3)))
    for part, expected in {TRAIN: learnt, VALIDATION: learnt, TEST: tested}.items():
        assert {label for _, label in examples(records, [part])} == set(expected.split())
    assert len(examples(records)) + records.info.left_out.get("image", 0) == 3 * len(homes.split())


@pytest.mark.parametrize(
    ("homes", "facts"),
    [
        ("train test", ["test"]),
        ("cat dog test", ["test", "cat", "dog"]),
        ("car/day car/night train/day train/night", ["train", "car"]),
        ("train/cat train/dog test/0 test/1", ["cat", "dog", 0, 1]),
        ("train/cat train/dog test/cat masks/one masks/two", ["masks"]),
    ],
)
def test_folders_with_several_readings_are_refused(homes, facts, tmp_path):
    with refused(UsageError, *facts):
        read_images(folders(tmp_path, dict.fromkeys(homes.split(), 3)))


@pytest.mark.parametrize("form", ["folder", "zip"])
def test_class_names_that_are_not_utf_8_stay_apart(form, tmp_path):
    names = ["猫", "狗", "鸟", "other"]
    raw = [name.encode("gbk") for name in names]
    if form == "folder":
        data = folders(tmp_path, dict.fromkeys(map(os.fsdecode, raw), 3))
    else:
        with zipfile.ZipFile(data := tmp_path / "a.zip", "w") as zipped:
            for number, name in enumerate(raw):
                picture(tmp_path / "one.png", number)
                zipped.write(tmp_path / "one.png", f"{str(number) * len(name)}/image.png")
        for number, name in enumerate(raw):  # zipfile itself writes only UTF-8 names.
            stand_in = f"{str(number) * len(name)}/image".encode()
            data.write_bytes(data.read_bytes().replace(stand_in, name + b"/image"))
    assert sorted(read_images(data, "gbk").classes) == sorted(names)
    try:
        outcome = len(read_images(data).classes)
    except UsageError as error:
        outcome = error.fix
    assert outcome == 4 or "encoding=" in outcome


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float32", 1), ("float32", 255), ("uint16", 255), ("uint16", 4095), ("uint16", 65535)],
)
def test_deep_images_keep_their_range_and_a_dark_one_stays_dark(dtype, white, tmp_path):
    ramp = numpy.linspace(0, 0.9, 1024).reshape(32, 32)
    for name, shades in {"bright": ramp, "dark": ramp / 4}.items():
        (tmp_path / name).mkdir()
        Image.fromarray((shades * white).astype(dtype)).save(tmp_path / name / "0.tif")
    records = images.read_records(str(tmp_path), 32)
    for row, shades in enumerate([ramp, ramp / 4]):
        given = pixels.values(Image.open(io.BytesIO(records.content(row))), records.info.ranges)
        assert abs(given - shades[..., None]).max() < (1 / white if dtype == "uint16" else 1e-6)


def test_twelve_bits_of_colour_are_not_read_as_sixteen_levels(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixel = chunk(b"IDAT" + zlib.compress(b"\0" + struct.pack(">3H", 4095, 2000, 0)))
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixel + chunk(b"IEND"))
    with refused(UsageError, "16-bit"):
        read_images(tmp_path)
