"""Open MPI: the launcher starts our bootstrap as every rank, and a node's first rank is its keeper.

A rank arrives over ssh or `kubectl exec`, with none of its pod's variables and no way to report.
"""

import collections
import importlib.util
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from kfp_trainjob.contract import env, events
from kfp_trainjob.contract.errors import Stopped, UsageError
from kfp_trainjob.contract.failure import REPORT_MARK, Failure, first_failure
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.contract.util import line_reader
from kfp_trainjob.contract.util.log import logger, write_line
from kfp_trainjob.contract.util.subprocesses import module_command
from kfp_trainjob.trainer.runtime import writable_dirs

# What belongs to the launcher's own pod.
_NOT_PASSED = (
    "OMPI_",
    "PMIX_",
    "PRTE_",
    "NVIDIA_",
    "SSH_",
    "HOSTNAME",
    "PWD",
    "OLDPWD",
    "SHLVL",
    "_",
)
# The operators set Open MPI 4's names. These are the same settings in 5.
_RENAMED = {
    "OMPI_MCA_plm_rsh_agent": "PRTE_MCA_plm_ssh_agent",
    "OMPI_MCA_plm_rsh_args": "PRTE_MCA_plm_ssh_args",
    "OMPI_MCA_orte_keep_fqdn_hostnames": "PRTE_MCA_prte_keep_fqdn_hostnames",
}
_SAY_AFTER_SECONDS = 10


def launch(job_dir: Path, spec: JobSpec) -> Failure | None:
    hostfile = os.environ.get("OMPI_MCA_orte_default_hostfile")  # noqa: SIM112
    if not shutil.which("mpirun") or (spec.in_pod and not hostfile):
        lacks = "has no hostfile of Open MPI's" if shutil.which("mpirun") else "lacks mpirun"
        raise UsageError(
            f"{'The launcher' if spec.in_pod else 'This computer'} {lacks}.",
            fix="Install Open MPI 4 or 5 there. For another MPI, use your own manifest.",
        )
    grace = os.environ.get(env.GRACE_SECONDS, "30")
    os.environ.update({new: os.environ[old] for old, new in _RENAMED.items() if old in os.environ})
    os.environ.update(
        {f"{prefix}_MCA_odls_base_sigkill_timeout": grace for prefix in ("OMPI", "PRTE")}
    )
    os.environ[env.MPI_SESSION] = uuid.uuid4().hex
    os.environ.setdefault("MASTER_PORT", "29500")
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--map-by", "slot"]
    mpirun += ["-np", str(spec.nodes * spec.procs)]
    mpirun += ["--hostfile", hostfile] if hostfile else ["--oversubscribe"]
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    if hostfile:
        os.environ["MASTER_ADDR"] = _address_of(_wait_for_workers(mpirun), Path(hostfile))
    own = (*_NOT_PASSED, *["CUDA_VISIBLE_DEVICES"] * spec.in_pod)
    mpirun += [word for name in os.environ if not name.startswith(own) for word in ("-x", name)]
    return _relay(
        [*mpirun, *module_command("kfp_trainjob.trainer.node.bootstrap", "mpi-rank", str(job_dir))]
    )


def _address_of(hostname: str, hostfile: Path) -> str:
    """Return the name by which the other pods know a host."""
    hosts = [line.split()[0] for line in hostfile.read_text().splitlines() if line.strip()]
    # With hostNetwork no entry matches, since a pod then has its machine's name.
    otherwise = hostname if hostname == socket.gethostname() else hosts[0]
    return next((h for h in hosts if h.partition(".")[0] == hostname.partition(".")[0]), otherwise)


def _wait_for_workers(mpirun: list[str]) -> str:
    """Return the host name of rank 0, once every worker's name and its sshd are up.

    Open MPI 4 puts rank 0 on the launcher if the hostfile lists it, and 5 on the first line.
    """
    command = [*mpirun, "sh", "-c", 'echo "rank $OMPI_COMM_WORLD_RANK is on $(uname -n)"']
    began, has_said = time.monotonic(), False
    patience = float(os.environ.get("PET_RDZV_CONF", "timeout=600").rpartition("=")[2])
    while (probe := subprocess.run(command, capture_output=True, text=True)).returncode:
        said = " ".join((probe.stderr or probe.stdout).replace("--", "").split())[:500]
        if time.monotonic() - began > patience:
            raise UsageError(
                "mpirun cannot reach the workers.",
                fix="Their image needs the same Open MPI and, except on MPIJob v1, sshd.",
                evidence=said,
            )
        if time.monotonic() - began > _SAY_AFTER_SECONDS and not has_said:
            has_said = True
            logger.info(f"Waiting: mpirun cannot reach the workers yet. Seen: {said}")
        time.sleep(min(1 + (time.monotonic() - began) / 10, 15))
    found = re.search(r"\brank 0 is on (\S+)", probe.stdout)
    return found[1] if found else ""


def _relay(command: list[str]) -> Failure | None:
    failures: list[Failure] = []
    tail: collections.deque[str] = collections.deque(maxlen=15)
    stopped: Stopped | None = None
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, **pipes
    ) as process:
        assert process.stdout is not None
        while True:
            try:
                for line in line_reader.split(line_reader.chunks(process.stdout.fileno())):
                    if failure := Failure.loads(line.partition(REPORT_MARK)[2]):
                        failures.append(failure)
                    elif not failures and not stopped:  # Or mpirun's own pages would hide it.
                        tail.append(events.render(line))
                        write_line(line)
                break
            except Stopped as error:
                stopped = error
                process.send_signal(signal.SIGTERM)
    first = first_failure(failures)
    if stopped and (first is None or first.is_follower):
        raise stopped
    if process.returncode == 0:
        return first
    return first or Failure(
        0, process.returncode, time.time(), evidence="\n".join(tail), part="mpirun"
    )


def aborting(command: list[str]) -> list[str]:
    """Or a rank of mpi4py that fails would wait in MPI_Finalize for the others, for ever."""
    is_python = re.fullmatch(r"python[\d.]*", os.path.basename(command[0]))
    if is_python and "mpi4py" not in command and importlib.util.find_spec("mpi4py"):
        options = list(itertools.takewhile(lambda word: word in ("-u", "-B", "-O"), command[1:]))
        return [command[0], *options, "-m", "mpi4py", *command[1 + len(options) :]]
    return command


def report(failure: Failure) -> None:
    os.write(sys.stdout.fileno(), f"\n{REPORT_MARK}{failure.dumps()}\n".encode())


class NodeRanks:
    """The ranks of one node. The first prepares the node, and stores once all of them are done."""

    def __init__(self, spec: JobSpec, node: int) -> None:
        rank, self._procs = int(os.environ["OMPI_COMM_WORLD_RANK"]), spec.procs
        self.index = rank % spec.procs
        # As torchrun sets them, for DeepSpeed and torch.distributed.
        sizes = {"WORLD_SIZE": spec.nodes * spec.procs, "LOCAL_WORLD_SIZE": spec.procs}
        own = {"RANK": rank, "LOCAL_RANK": self.index, **sizes}
        os.environ.update({name: str(value) for name, value in own.items()})
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if not spec.in_pod and (each := len(gpus) // spec.nodes) and gpus[0]:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[node * each : (node + 1) * each])
        self._before = dict(os.environ)
        self._folder = writable_dirs.cache_dir() / "mpi" / f"{os.environ[env.MPI_SESSION]}-{node}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def announce(self, command: list[str], cwd: Path) -> None:
        """An empty command says that there is nothing to do."""
        changed = {k: v for k, v in os.environ.items() if self._before.get(k) != v}
        order = {"command": command, "cwd": str(cwd), "variables": changed}
        (self._folder / "order.new").write_text(json.dumps(order))
        (self._folder / "order.new").replace(self._folder / "order.json")

    def await_order(self) -> tuple[list[str], Path]:
        order = json.loads(self._once_there("order.json").read_text())
        os.environ.update(order["variables"])
        return order["command"], Path(order["cwd"])

    def sign_off(self) -> None:
        (self._folder / f"done-{self.index}").touch()

    def await_others(self) -> None:
        for index in range(1, self._procs):
            self._once_there(f"done-{index}")
        shutil.rmtree(self._folder, ignore_errors=True)

    def _once_there(self, name: str) -> Path:
        """No limit: mpirun ends every rank when one fails."""
        while not (self._folder / name).exists():
            time.sleep(0.05)
        return self._folder / name
