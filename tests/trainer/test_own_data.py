"""Images and tables as people have them."""

import io
import shutil

import numpy
import pytest
from PIL import Image

from helpers import ROOT, write
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data import images, splits, texts
from messages import EMPTY, WARNING, assert_line, assert_names, names, refused
from testbed import pictures

TABLES = ROOT / "tests/inputs/tables"


def records(path, text="", label="", task="classification"):
    pack = texts.pack(str(path), task, text, label, 0)
    found = [(pack.content(row).decode(), pack.classes[n]) for row, n in enumerate(pack.labels)]
    return found, " ".join(pack._warnings)


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("excel-semicolons.csv", []),
        ("title-and-blank-rows.csv", []),
        ("blank-lines.jsonl", []),
        ("windows-1252.csv", []),
        ("label-spellings.tsv", ["positive", "POSITIVE", "Positive"]),
    ],
)
def test_an_untidy_table_gives_the_clean_ones_records(name, warning):
    clean, (found, said) = records(TABLES / "clean.csv")[0], records(TABLES / name)
    assert (len(clean), clean[4], clean[3][0][:4]) == (6, ("NA", "negative"), "Très")
    assert found == clean
    assert names(said, *warning) if warning else not said


def test_labels_that_a_spreadsheet_or_a_typist_has_changed_are_one_class(tmp_path):
    found, _ = records(write(tmp_path, "a.csv", "text,label\na,1\nb,1.0\nc,1\nd,no.\ne,no\nf,NaN"))
    assert [label for _, label in found] == ["1", "1", "1", "no", "no"]


def test_a_row_without_a_label_is_named_and_unclear_columns_are_asked_for():
    found, said = records(TABLES / "missing-label.csv")
    assert len(found) == 5
    assert_names(said, "missing-label.csv", "row 7")
    with refused(UsageError, "title", "body", "mood", "verdict", "text_column", "label_column"):
        records(TABLES / "unclear-columns.csv")
    with refused(UsageError, "clean.csv", "rating"):
        records(TABLES / "clean.csv", label="rating")
    assert records(TABLES / "unclear-columns.csv", "Body", "mood") == records(TABLES / "clean.csv")


@pytest.mark.parametrize(
    ("name", "text", "task", "facts"),
    [
        ("a.csv", "text,label\na,x\nb, c,y\n", "classification", ["a.csv", "row 3", 2, "','"]),
        (
            "a.csv",
            'text,label\na,x\n"b,y\nc,x\n',
            "classification",
            ["a.csv", "row 3", "unexpected end of data"],
        ),
        ("a.csv", "text,label\n", "classification", [EMPTY]),
        (
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text',
            "classification",
            ["a.jsonl", "line 2", "JSON"],
        ),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "a"}]}',
            "sft",
            ["a.jsonl", "line 1", "assistant"],
        ),
    ],
)
def test_a_broken_table_is_refused_with_its_row(name, text, task, facts, tmp_path):
    with refused(UsageError, *facts):
        records(write(tmp_path, name, text), task=task)


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_a_tenth_and_new_examples_move_no_old_one(seed):
    rng = numpy.random.default_rng(seed)
    labels = numpy.append([2, 2, 2], rng.choice(2, 9997, p=[0.9, 0.1]))
    keys, given = rng.integers(-(2**63), 2**63 - 1, 10_000), numpy.zeros(10_000, int)
    parts = splits.divide(given, labels, keys, seed)
    assert sorted(parts[:3]) == [0, 1, 2]
    for label in (0, 1):
        shares = numpy.bincount(parts[labels == label]) / (labels == label).sum()
        assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.04)
    assert (splits.divide(given[:5000], labels[:5000], keys[:5000], seed) == parts[:5000]).all()
    assert (splits.divide(given, labels, keys, seed + 1) != parts).mean() > 0.2


def test_a_small_class_gives_a_fifth_at_most():
    keys, zeros = numpy.array([splits.key_of(f"{n}") for n in range(12)]), numpy.zeros(12, int)
    assert {(splits.divide(zeros, zeros, keys, seed) == 2).sum() for seed in range(200)} == {1, 2}


@pytest.fixture
def folder(small_data, tmp_path):
    return pictures.write(small_data, tmp_path / "own" / "set", 10)


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_a_messy_folder_and_its_archive_are_the_same_data(form, folder, tmp_path, capsys):
    pack = images.pack(str(folder), 28, 0)
    pack.announce("image")
    assert (pack.classes, len(pack.labels)) == (["bag", "pantalón", "sneaker"], 30)
    assert_line(capsys.readouterr().err, WARNING, "1 image", "bag/broken.jpg")
    archive = shutil.make_archive(str(tmp_path / "a"), form, folder.parent)
    assert images.pack(archive, 28, 0).digest == pack.digest


@pytest.mark.parametrize("form", pictures.FORMS, ids=lambda form: form[0])
def test_every_form_of_an_image_is_read_upright_and_in_its_own_shades(form, tmp_path):
    suffix, change, options = form
    original = Image.linear_gradient("L").resize((28, 28))
    (tmp_path / "a").mkdir()
    change(original).save(tmp_path / "a" / f"one{suffix}", **options)
    read = Image.open(io.BytesIO(images.pack(str(tmp_path), 28, 0).content(0)))
    assert abs(numpy.asarray(read, float) - numpy.asarray(original)[..., None]).mean() < 5


def test_given_parts_are_kept_though_one_lacks_a_class(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path / "split" / "Train")
    shutil.copytree(folder / "sneaker", tmp_path / "split" / "valid" / "Sneaker")
    pack = images.pack(str(tmp_path / "split"), 28, 0)
    pack.announce("image")
    assert pack.rows(splits.TEST, pack.classes)[1].tolist() == [2] * 10
    assert_line(capsys.readouterr().err, WARNING, splits.PURPOSES[splits.TEST], "bag", "pantalón")


def test_too_many_unreadable_images_stop_the_run(folder):
    for path in list((folder / "bag").glob("*.JPG")):
        path.write_bytes(path.read_bytes()[:700])
    with refused(UsageError, "5%", 31, "bag/broken.jpg"):
        images.pack(str(folder), 28, 0)
