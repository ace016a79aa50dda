"""An example's split depends on its content, and everything that is given is accounted for."""

import collections
import csv
import gzip
import json
import random

import numpy
import pytest

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data import splits
from kfp_trainjob.trainer.data.splits import TEST, TRAIN, VALIDATION
from messages import refused
from testbed.own_data import examples, folders, number_of, picture, read_images, read_texts


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_a_tenth_and_new_examples_move_no_old_one(seed):
    rng = numpy.random.default_rng(seed)
    labels = numpy.append([2, 2, 2], rng.choice(2, 9997, p=[0.9, 0.1]))
    keys, given = rng.integers(-(2**63), 2**63 - 1, 10_000), numpy.zeros(10_000, int)
    parts = splits.by_content(given, labels, keys)
    assert sorted(parts[:3]) == [0, 1, 2]
    for label in (0, 1):
        shares = numpy.bincount(parts[labels == label]) / (labels == label).sum()
        assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.04)
    assert (splits.by_content(given[:5000], labels[:5000], keys[:5000]) == parts[:5000]).all()


def test_a_small_class_gives_one_at_least_and_a_fifth_at_most():
    keys = numpy.random.default_rng(0).integers(-(2**63), 2**63 - 1, (200, 12))
    zeros = numpy.zeros(12, int)
    assert {(splits.by_content(zeros, zeros, own) == TEST).sum() for own in keys} == {1, 2}


def test_another_name_moves_no_image(tmp_path):
    def split():
        records = read_images(tmp_path)
        return [{content for content, _ in examples(records, [part])} for part in range(3)]

    folders(tmp_path, {"cat": 40, "dog": 40})
    before = split()
    for path in (tmp_path / "cat").rename(tmp_path / "kitten").iterdir():
        path.rename(path.with_stem(f"new-{path.stem}"))
    assert split() == before


def invent(rng):
    """Return rows of a split, a class and a number. Some are copies, and some are damaged."""
    classes = rng.sample(["cat", "dog", "猫", "7", "test tube"], rng.randint(2, 4))
    homes = ["train", *rng.sample(["val", "test", "december"], rng.randint(0, 3))]
    homes = homes if {"val", "test"} & set(homes) else ["train"]
    rows = [(h, c) for h in homes for c in classes for _ in range(rng.randint(3, 14))]
    rows = [(home, label, number) for number, (home, label) in enumerate(rows)]
    trained = [row for row in rows if row[0] == "train"]
    for _, label, number in rng.choices(trained, k=rng.randint(0, 8)):
        rows.append((rng.choice(homes), label, number))
    rows += [(rng.choice(homes), rng.choice(classes), None)] * rng.randint(0, 1)
    rng.shuffle(rows)
    return rows


def as_folders(rows, root, rng):
    for index, (home, label, number) in enumerate(rows):
        path = root / home / label / rng.choice(["", "more"]) / f"{index}.png"
        picture(path, number or 0)
        if number is None:
            path.write_bytes(b"damaged")
        else:
            path.rename(path.with_suffix(rng.choice([".png", ".PNG", ".jpg", "", ".download"])))
    return read_images(root), number_of, "image"


def as_tables(rows, root, rng):
    files = collections.defaultdict(list)
    for home, label, number in rows:
        text = "" if number is None else f'{number} is "é",\n\tor not'
        files[f"{home}-{rng.randrange(2)}"].append({"text": text, "label": label})
    for name, own in files.items():
        suffix = rng.choice([".csv", ".tsv", ".csv.gz", ".jsonl"])
        opener = gzip.open if suffix == ".csv.gz" else open
        with opener(root / f"{name}{suffix}", "wt", encoding="utf-8", newline="") as file:
            if suffix == ".jsonl":
                file.writelines(json.dumps(row) + "\n" for row in own)
            else:
                writer = csv.DictWriter(file, own[0], delimiter="\t" if suffix == ".tsv" else ",")
                writer.writeheader()
                writer.writerows(own)
    return read_texts(root, encoding="utf-8"), lambda content: int(content.split()[0]), "row"


@pytest.mark.parametrize("form", [as_folders, as_tables])
@pytest.mark.parametrize("seed", range(25))
def test_used_plus_counted_equals_given_and_no_example_is_in_two_splits(seed, form, tmp_path):
    rows = invent(rng := random.Random(seed))
    records, number, noun = form(rows, tmp_path, rng)
    used = [[(label, number(c)) for c, label in examples(records, [part])] for part in range(3)]

    assert sum(map(len, used)) + records.info.left_out.get(noun, 0) == len(rows)
    assert sum(len({n for _, n in own}) for own in used) == len({n for own in used for _, n in own})
    learnt = [(label, n) for home, label, n in rows if home in ("train", "december")]
    held_out = [(label, n) for home, label, n in rows if (label, n) not in learnt]
    whole = [each for each in learnt + held_out if each[1] is not None]
    assert sorted(used[TRAIN] + used[VALIDATION] + used[TEST]) == sorted(whole)
    assert not set(used[TRAIN]) & set(held_out)
    assert [{label for label, _ in own} for own in used] == [{row[1] for row in rows}] * 3


def test_copies_with_different_labels_stay_together_and_are_found_in_order(tmp_path):
    lines = [f"{n},{label}" for n in range(30) for label in ("ab" if n < 25 else "ac")]
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *lines]))
    records = read_texts(tmp_path / "a.csv")
    assert records.split_ids[::2].tolist() == records.split_ids[1::2].tolist()
    assert records.find(records.keys[[8, 2, 8, 2]]).tolist() == [8, 2, 9, 3]
    with refused(UsageError, 1, 2):
        records.find(numpy.array([records.keys[0], 12345]))
