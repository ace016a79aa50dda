"""Unpacks a Debian package without installing it, and without being root."""

import subprocess
from pathlib import Path


def unpack(package: str, scratch: Path) -> Path:
    """Return the root of the package's files, or raise OSError with apt's message."""
    for name in ("lists/partial", "cache/archives/partial"):
        (scratch / name).mkdir(parents=True)
    # Package lists of our own: a fresh machine has none, and the system's are not ours to change.
    settings = scratch / "apt.conf"
    settings.write_text(
        "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        'Acquire::Retries "1";\nAcquire::http::Timeout "20";\n'
    )
    apt = ["apt-get", "-qq", "-c", str(settings)]
    apt += ["-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}/cache"]
    # One broken source fails the update, though another may have the package.
    _run([*apt, "update"], scratch, check=False)
    _run([*apt, "download", package], scratch)
    _run(["dpkg-deb", "--extract", *map(str, scratch.glob("*.deb")), "files"], scratch)
    return scratch / "files"


def _run(command: list[str], folder: Path, check: bool = True) -> None:
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=600, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise OSError(f"{command[0]} did not finish in {error.timeout:.0f} s") from error
    if check and done.returncode:
        raise OSError(done.stderr.strip().rpartition("\n")[2] or f"{command[0]} failed")
