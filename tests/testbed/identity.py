"""Who a container runs as, and what the kubelet does to its volumes for `fsGroup`.

Only root can give a process other ids that the kernel checks. For anyone else a user namespace
shows the ids, and every file stays the user's own.
"""

import functools
import os
import shutil
import stat
import subprocess
from dataclasses import dataclass

from testbed.servers import program

# Those of a container runtime's defaults that bear on files and ids.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")


@functools.cache
def is_enforced():
    if os.geteuid() or not shutil.which("setpriv"):
        return False
    options, prefix = Identity(1000, 1000, (), ()).real()
    probe = [program("bwrap"), *options, "--ro-bind", "/", "/", "--unshare-pid", *prefix, "true"]
    return not subprocess.run(probe, capture_output=True, check=False).returncode


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: tuple
    capabilities: tuple

    @classmethod
    def of(cls, pod, container, image_user):
        """A uid that has no passwd entry, as here, gets group 0 unless one is named."""
        shared, own = pod.get("securityContext", {}), container.get("securityContext", {})
        given = {**shared, **own}
        user, _, group = image_user.partition(":")
        uid = given.get("runAsUser", int(user))
        gid = given.get("runAsGroup", 0 if "runAsUser" in given else int(group or 0))
        groups = [*shared.get("supplementalGroups", []), shared.get("fsGroup", gid)]
        dropped = {*own.get("capabilities", {}).get("drop", [])}
        kept = [name for name in _CAPABILITIES if not uid and not dropped & {name, "ALL"}]
        return cls(uid, gid, tuple(sorted({gid, *groups})), tuple(kept))

    def sandbox(self):
        """Returns bubblewrap's options, and the words that go before the command."""
        if is_enforced():
            return self.real()
        return ["--unshare-user", "--uid", str(self.uid), "--gid", str(self.gid)], []

    def real(self):
        options = ["--cap-drop", "ALL"]
        for name in {*self.capabilities, "SETUID", "SETGID", "SETPCAP"}:
            options += ["--cap-add", f"CAP_{name}"]
        kept = ",".join(["-all", *(f"+{name.lower()}" for name in self.capabilities)])
        prefix = [shutil.which("setpriv"), f"--reuid={self.uid}", f"--regid={self.gid}"]
        prefix += [f"--groups={','.join(map(str, self.groups or [self.gid]))}", "--inh-caps=-all"]
        return options, [*prefix, f"--bounding-set={kept}", "--pdeathsig=KILL", "--"]


def apply_fs_group(folder, context):
    if (group := context.get("fsGroup")) is None or not is_enforced():
        return
    shared, root = stat.S_ISGID | 0o770, folder.stat()
    is_set = root.st_gid == group and root.st_mode & shared == shared
    if is_set and context.get("fsGroupChangePolicy") == "OnRootMismatch":
        return
    for path in [*folder.rglob("*"), folder]:
        if path.exists() and not path.is_symlink():
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | (shared if path.is_dir() else 0o660))
