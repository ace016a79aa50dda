"""Tables and archives take time and memory by what is used of them, or are refused by name."""

import gzip
import io
import json
import tarfile

import pyarrow.parquet
import pytest

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer.data import sources
from kfp_trainjob.trainer.data.text import tables, text_files
from messages import assert_line, refused
from testbed.capped import capped
from testbed.own_data import examples, folders, json_lines, read_texts, summary_of

SETUP = "from testbed.own_data import *"
ROWS = [(f"t{n}", "ab"[n % 2]) for n in range(20)]
EXPECTED = [(text.encode(), label) for text, label in ROWS]


def test_a_wide_header_is_read_and_short_rows_cost_nothing_for_it(tmp_path):
    header = ",".join(["text", "label", *(f"c{n}" for n in range(30_000))])
    rows = [f"t{n},{'ab'[n % 2]}" + ",0" * 30_000 * (n < 3) for n in range(20_000)]
    (path := tmp_path / "wide.csv").write_text("\n".join([header, *rows]))
    assert capped(SETUP, "len(read_texts(path).keys)", megabytes=150, path=path) == 20_000


@pytest.mark.parametrize(
    ("name", "start", "filler", "mebibytes", "facts"),
    [
        ("one.json.gz", b'{"data":[', b'{"text":"abc"},\x20', 300, ["line 1", "64 Mi"]),
        ("list.json.gz", b"[", b'{"text":"abc"},\x20', 257, ["256 MiB"]),
        ("line.csv.gz", b"text,label\na,b\n", b"x", 300, ["line 3", "64 Mi"]),
        ("cell.csv.gz", b"text,label\na,b\n", b"x", 17, ["row 3", "16 Mi"]),
        ("wide.csv.gz", b"text,label,", b"ab,c", 60, ["1,000,000"]),
    ],
)
def test_a_table_past_a_limit_is_refused(name, start, filler, mebibytes, facts, tmp_path):
    block = gzip.compress(filler * (2**20 // len(filler)), 1)
    (path := tmp_path / name).write_bytes(gzip.compress(start) + block * mebibytes)
    with refused(UsageError, name, *facts):
        capped(SETUP, "read_texts(path)", megabytes=300, path=path)


def test_a_json_list_may_be_one_line_of_any_length(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE", 50)
    items = [{"text": text, "label": label} for text, label in ROWS]
    (path := tmp_path / "a.json").write_text("\ufeff" + " " * 5000 + json.dumps(items))
    assert examples(read_texts(path)) == EXPECTED


@pytest.mark.parametrize(
    ("record", "task", "facts"),
    [
        ("{'text': 'x' * (2**24 + 1), 'label': 'a'}", "classification", ["text", "16 Mi"]),
        ("{'text': 'x', 'label': '1' * 5000}", "classification", ["5,000", "1,000"]),
        ("{'messages': [{'role': 'bot', 'content': 'x'}] * 2001}", "sft", ["2,001", "2,000"]),
    ],
)
def test_a_record_past_a_limit_is_refused_with_its_line(record, task, facts, tmp_path):
    path = json_lines(tmp_path / "a.jsonl", lambda _: eval(record), size=1)
    with refused(UsageError, "a.jsonl", "line 1", *facts):
        capped(SETUP, "read_texts(path, task)", megabytes=200, path=path, task=task)


def test_json_lines_whose_fields_never_repeat_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_COLUMNS", 30)
    with refused(UsageError, "a.jsonl", 30):
        read_texts(json_lines(tmp_path / "a.jsonl", lambda n: {f"id{n}": 1}))


def parquet_with_a_damaged_column(path, columns, damaged):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    group = pyarrow.parquet.read_metadata(path).row_group(0)
    chunk = group.column(list(columns).index(damaged))
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    with pytest.raises((OSError, pyarrow.ArrowException)):
        pyarrow.parquet.read_table(path)


def test_only_the_used_columns_of_parquet_are_read(tmp_path):
    texts, labels = zip(*ROWS, strict=True)
    (data := tmp_path / "data").mkdir()
    columns = {"Text": texts, "embedding": [[0.5] * 8] * 20, "label": labels}
    parquet_with_a_damaged_column(data / "rows.parquet", columns, "embedding")
    parquet_with_a_damaged_column(data / "vectors.parquet", {"vector": [[0.5]] * 7}, "vector")
    pack = read_texts(data)
    assert examples(pack) == EXPECTED
    assert_line(summary_of(pack), "7 rows", "vectors.parquet")


def test_a_parquet_column_that_a_chat_would_lose_is_still_seen(tmp_path):
    columns = {"prompt": ["a"], "completion": ["b"], "tools": ["search"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    with refused(UsageError, "tools", "row 1"):
        read_texts(tmp_path / "a.parquet", "sft")


def test_links_in_an_archive_get_their_files_without_a_search_for_each(tmp_path):
    count = 1500
    with tarfile.open(path := tmp_path / "a.tar.gz", "w:gz", compresslevel=1) as tar:

        def add(name, content=b"", **fields):
            member = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **fields}.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(content))

        add("first", type=tarfile.SYMTYPE, linkname="links/7")
        add(".padding", bytes(2**26))  # Each step backwards would decompress it again.
        for n in range(count):
            add(f".blobs/{n}", str(n).encode())
        for n in reversed(range(count)):
            add(f"links/{n}", type=tarfile.SYMTYPE, linkname=f"../.blobs/{n}")
        add("hard", type=tarfile.LNKTYPE, linkname=".blobs/3")
        add("loop", type=tarfile.SYMTYPE, linkname="loop")
        add("outside", type=tarfile.SYMTYPE, linkname="../a.tar.gz")
    setup = "from kfp_trainjob.trainer.data.sources import fetch, list_files"
    contents = "{name: file.read_text() for name, file in list_files(fetch(path)).files.items()}"
    expected = {f"links/{n}": str(n) for n in range(count)}
    expected |= {"first": "7", "hard": "3", "loop": "", "outside": ""}
    assert capped(setup, contents, megabytes=50, path=path) == expected


def test_many_classes_with_folders_inside_are_placed_in_linear_time():
    setup = "from kfp_trainjob.trainer.data.image.class_folders import find_classes"
    found = "find_classes([f'n{n}/x/a.png' for n in range(40_000)], '')"
    labels = f"len({{each.label for each in {found}.values()}})"
    assert capped(setup, labels, megabytes=150) == 40_000


@pytest.mark.parametrize(("limit", "value"), [("MAX_NAMES", 11), ("MAX_DEPTH", 2)])
def test_a_folder_past_a_limit_is_refused(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, limit, value)
    with refused(UsageError, data := folders(tmp_path / "data", {"a/b/c": 10}), value):
        sources.list_files(data)
