"""What a step finds in the pod that KFP gives it: its Secrets, and an identity of KFP's making.

KFP's launcher shares the step's container, and takes the keys for its own store from the variables
there. So ours arrive as files, or under other names, and only the step's process sets them.
"""

import contextlib
import os
from pathlib import Path

from kfp_trainjob.contract import env

_PREFIX = "KFP_TRAINJOB_HIDDEN_"


def hidden(name: str) -> str:
    """Return the name under which a variable reaches the step's container."""
    is_kfps_too = name.startswith("AWS_") or name == "GOOGLE_APPLICATION_CREDENTIALS"
    return _PREFIX + name if is_kfps_too else name


def reveal() -> None:
    """Set the variables of the S3 Secret, and then those of `secret_env`, as a job has them."""
    found = {}
    for key, name in env.S3_SECRET_KEYS.items() if os.environ.get(env.S3_SECRET) else ():
        with contextlib.suppress(FileNotFoundError):
            content = Path(env.S3_SECRET_MOUNT, key).read_bytes()
            found[name] = os.fsdecode(content.replace(b"\0", b"")).strip()
    for name in [name for name in os.environ if name.startswith(_PREFIX)]:
        found[name.removeprefix(_PREFIX)] = os.environ.pop(name)
    if found.keys() & {env.S3_ACCESS_KEY, "AWS_ACCESS_KEY_ID"}:
        os.environ.pop("AWS_SESSION_TOKEN", None)  # It belongs to the container's own keys.
    os.environ.update(found)


def sharing_fix() -> str:
    """Say what gives a step access to the folders that a job made on a PVC."""
    return (
        f"This step runs as {os.getuid()}:{os.getgid()}. To give it the group of the job's pods, "
        'set kfp_version = "2.16" in the site file, or on an older KFP use an image with that '
        "group. The site's group says which one it is."
    )
