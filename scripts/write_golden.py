"""Writes the golden samples of a release into tests/golden/VERSION, with that release's code.

    python scripts/write_golden.py CHECKOUT [SAMPLE ...]

The samples are written by the commit that CHECKOUT is at. This Python supplies the other packages.
"""

import argparse
import io
import os
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def make_environment(folder, checkout, commit):
    """Return a Python that imports the commit as kfp_trainjob, and this Python's other packages.

    All of them are reached through `folder`, because ONNX and pt2 files record source paths.
    """
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder, "platbase": folder}))
    source = subprocess.check_output(["git", "archive", commit], cwd=checkout)
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        archive.extractall(packages / "kfp_trainjob", filter="data")
    others = [path for path in sys.path if Path(path).name == "site-packages"]
    links = [folder / f"site-packages-{number}" for number in range(len(others))]
    for link, target in zip(links, others, strict=True):
        link.symlink_to(target)
    # Plain lines run no .pth file of those folders, so an editable install stays out of sight.
    (packages / "others.pth").write_text("".join(f"{link}\n" for link in links))
    return folder / "bin" / "python"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a git checkout at the release's commit")
    parser.add_argument("samples", nargs="*", help="default: all that the release lacks")
    options = parser.parse_args()
    head = ["git", "rev-parse", "HEAD"]
    commit = subprocess.check_output(head, cwd=options.checkout, text=True).strip()
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "KFP_", "KF_", "KUBE", "HF_", "PYTHON"))
    }
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1"}
    variables |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}/scripts:{ROOT}/tests"}
    private = [ROOT, options.checkout.resolve(), Path.home(), *site.getsitepackages()]
    with tempfile.TemporaryDirectory(prefix="golden-", dir="/tmp") as folder:
        python = make_environment(Path(folder), options.checkout, commit)
        command = [python, "-m", "golden_samples", *options.samples, "--commit", commit]
        command += ["--into", ROOT / "tests/golden", "--private-paths", *private]
        return subprocess.run(command, cwd=folder, env=variables, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
