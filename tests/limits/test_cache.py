"""The cache is bounded, and never loses what a process uses."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys

import pytest

from kfp_trainjob.contract.errors import DiskFull, UsageError
from kfp_trainjob.trainer.runtime import cache
from messages import refused
from testbed.own_data import examples, read_texts, table


def name(number, kind="packs"):
    return f"{kind}/{number:020}"


def of_size(size):
    return lambda folder: (folder / "file").write_bytes(bytes(size))


def use(number, size=1000, kind="packs", version=""):
    with cache.using(name(number, kind), of_size(size), version):
        pass


def kept(home, kind="packs"):
    return sorted(int(path.parent.name[:20]) for path in home.glob(f"{kind}/*/file"))


def test_data_that_changes_each_night_leaves_one_pack(home, tmp_path):
    other = table(tmp_path / "other.csv", "other", 30)
    read_texts(other)
    for rows in (50, 51, 52):
        assert len(read_texts(table(tmp_path / "a.csv", "a", rows)).keys) == rows
    assert sorted(path.read_bytes()[:1] for path in home.glob("packs/*/records")) == [b"a", b"o"]
    assert len(list(home.glob("packs/*"))) == 6  # Each with its two lock files.


def test_a_pack_that_is_in_use_stays_until_the_next_change(home, tmp_path):
    first = read_texts(table(tmp_path / "a.csv", "a", 50))
    read_texts(table(tmp_path / "a.csv", "a", 51))
    assert (len(examples(first)), len(list(home.glob("packs/*/records")))) == (50, 2)
    del first
    read_texts(table(tmp_path / "a.csv", "a", 52))
    assert len(list(home.glob("packs/*/records"))) == 1


def test_the_least_recently_used_go_but_not_the_last_of_a_kind(home, monkeypatch):
    monkeypatch.setenv("KFP_TRAINJOB_CACHE_SIZE", "2.5k")
    use(9, 100_000, "fetched")
    for number in (1, 2, 3, 1, 4):
        use(number)
    assert (kept(home), kept(home, "fetched")) == ([1, 3, 4], [9])


def test_small_entries_are_bounded_by_their_number(home, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    for number in range(10):
        use(number, 1, "code")
    assert kept(home, "code") == [6, 7, 8, 9]


def test_an_entry_stays_while_another_process_uses_it_and_goes_after_its_kill(home, monkeypatch):
    monkeypatch.setenv("KFP_TRAINJOB_CACHE_SIZE", "0")
    use(1)
    code = "from kfp_trainjob.trainer.runtime import cache\n"
    code += f"print(cache.existing({name(1)!r})); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as user:
        assert user.stdout.readline().strip() == str(home / name(1))
        use(2)
        use(3)
        assert kept(home) == [1, 3]
        user.kill()
    use(4)
    assert kept(home) == [4]


def test_users_that_evict_each_other_always_find_their_entry_whole(monkeypatch):
    monkeypatch.setenv("KFP_TRAINJOB_CACHE_SIZE", "0")

    def read(turn):
        number = turn * turn % 7
        with cache.using(name(number), of_size(number)) as folder:
            cache.make_room(float("inf"))
            return (folder / "file").stat().st_size - number

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert set(threads.map(read, range(300))) == {0}


def test_only_the_caches_own_entries_are_removed(home):
    own = ["code/project/a.py", "code/poetry.lock", f"{name(5)}/a", "data/a/b", "runs/a/step.log"]
    left = [f"{name(6)}/file", f"{name(6)}.lock", f"{name(7)}.partial/file", f"{name(7)}.lock"]
    for path in (home / each for each in [*own, *left]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert cache.make_room(float("inf"))
    assert {str(p.relative_to(home)) for p in home.rglob("*") if p.is_file()} == set(own)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs Linux's /dev/full.")
def test_a_full_disk_empties_the_cache_before_it_is_reported(home):
    def fill_if_alone(folder):
        with open("/dev/full" if kept(home) else folder / "file", "w") as file:
            file.write("x")

    use(1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(cache.using(name(2), fill_if_alone))
        with refused(DiskFull, "KFP_TRAINJOB_CACHE"):
            cache.cached(name(3), fill_if_alone)
    assert kept(home) == [2]


def test_a_size_that_is_none_is_refused(monkeypatch):
    monkeypatch.setenv("KFP_TRAINJOB_CACHE_SIZE", "plenty")
    with refused(UsageError, "KFP_TRAINJOB_CACHE_SIZE", "plenty"):
        use(1)
