"""Writes and packs each sample. scripts/write_golden.py starts this in the release's Python."""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from golden_samples.recorder import Recorder
from golden_samples.samples import SAMPLES
from kfp_trainjob import __version__

PACKED = ("project", "inputs", "storage", "cache/runs")
# The rest of a local run's folder is logs and reports.
ARTIFACTS = ("checkpoint", "model", "evaluation")


def check_child_runs_the_release():
    script = "import kfp_trainjob; print(kfp_trainjob.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    if not Path(found).is_relative_to(sys.prefix):
        sys.exit(f"A child process imports {found}, and not the checkout's commit.")


def contents(path):
    """Yield a file's bytes, and those of its members if it is an archive."""
    yield (content := path.read_bytes())
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    elif path.name.endswith(".tar.gz"):
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            yield from (archive.extractfile(each).read() for each in archive if each.isfile())


def is_packed(path):
    if "__pycache__" in path.parts:
        return False
    return path.is_dir() or "runs" not in path.parts or path.name in ARTIFACTS


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def pack(home, target, private_paths):
    found = (path for folder in PACKED for path in sorted((home / folder).rglob("*")))
    paths = list(filter(is_packed, found))
    for path in filter(Path.is_file, paths):
        for private in private_paths:
            if any(f"{private}/".encode() in content for content in contents(path)):
                sys.exit(f"{path} holds {private}, which is a path of this computer.")
    with tarfile.open(target, "w:xz", preset=6) as archive:
        for path in paths:
            archive.add(path, path.relative_to(home), recursive=False, filter=without_owner)


def as_json(expected):
    """Return JSON with a line for each entry of a list, which is short and can be reviewed."""
    fields = []
    for name, value in expected.items():
        text = json.dumps(value)
        if value and isinstance(value, list):
            text = "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in value) + "\n ]"
        fields.append(f" {json.dumps(name)}: {text}")
    return "{\n" + ",\n".join(fields) + "\n}\n"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("samples", nargs="*")
    parser.add_argument("--commit", required=True)
    parser.add_argument("--into", type=Path, required=True)
    parser.add_argument("--private-paths", nargs="+", required=True)
    options = parser.parse_args()
    if unknown := set(options.samples) - SAMPLES.keys():
        sys.exit(f"There is no sample {min(unknown)}. Choose from: {', '.join(SAMPLES)}.")
    check_child_runs_the_release()
    folder = options.into / __version__
    folder.mkdir(exist_ok=True)
    for name in options.samples or SAMPLES:
        if (folder / f"{name}.json").exists():
            print(f"{name} is already in {folder}, and stays as it is.", flush=True)
            continue
        home = Path(f"/tmp/golden-{__version__}/{name}")
        shutil.rmtree(home, ignore_errors=True)
        recorder = Recorder(home, options.commit)
        SAMPLES[name](recorder)
        recorder.record_listing()
        pack(home, folder / f"{name}.tar.xz", options.private_paths)
        (folder / f"{name}.json").write_text(as_json(recorder.expected))
        shutil.rmtree(home)
        print(f"Wrote {name}: {(folder / f'{name}.tar.xz').stat().st_size:,} bytes", flush=True)


if __name__ == "__main__":
    main()
