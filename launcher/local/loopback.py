"""Keeps a job on this computer from listening on any network."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from kfp_trainjob.launcher.local import loopback_hook

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_INTERFACE_OF = (
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"),
    *("OMPI_MCA_oob_tcp_if_include", "PRTE_MCA_oob_tcp_if_include"),
)


def confined(variables: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return a job's variables. An interface that they name is the cluster's, and is replaced."""
    folder.mkdir(exist_ok=True)
    shutil.copyfile(loopback_hook.__file__, folder / "sitecustomize.py")
    path = [str(folder), variables.get("PYTHONPATH")]
    return {
        **variables,
        **dict.fromkeys(_INTERFACE_OF, _INTERFACE),
        "OMPI_MCA_btl": "^tcp",  # Its ranks share memory.
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
    }
