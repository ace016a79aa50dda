"""Real Open MPI 4 on several host names. Version 5 starts no other host over loopback."""

import os
import subprocess
import sys

import pytest

from helpers import write
from kfp_trainjob.contract.job_spec import SPEC_FILE, JobSpec
from testbed import install, servers

HOSTS = ["a-node-0-0", "a-node-0-1", "a-launcher-0-0"]


@pytest.mark.parametrize("listed", [HOSTS, HOSTS[:2]], ids=["Trainer", "MPIJob"])
def test_master_addr_is_the_host_of_rank_0(listed, tmp_path):
    script = 'echo "$(uname -n).a $MASTER_ADDR" > "$KFP_TRAINJOB_OUTPUT_DIR/$RANK"'
    folder = tmp_path / "checkpoints" / "a"
    spec = JobSpec(str(folder), command=["sh", "-c", script], framework="mpi", nodes=len(listed))
    write(tmp_path, SPEC_FILE, spec.dumps())
    as_host = f"{servers.program('bwrap')} --unshare-user --unshare-uts --dev-bind / /"
    # Only the launcher's name resolves, or mpirun would take the others for its own machine.
    hosts = write(tmp_path, "hosts", f"127.0.0.1 localhost {HOSTS[-1]} {HOSTS[-1]}.a\n")
    no_dns = write(tmp_path, "nsswitch", "hosts: files\n")
    as_host += f" --ro-bind {hosts} /etc/hosts --ro-bind {no_dns} /etc/nsswitch.conf --hostname"
    agent = write(tmp_path, "agent", f'#!/bin/sh\nh=${{1%%.*}}; shift; {as_host} $h sh -c "$*"\n')
    agent.chmod(0o755)
    hostfile = write(tmp_path, "hostfile", "".join(f"{host}.a slots=1\n" for host in listed))
    variables = {
        "PATH": f"{servers.installed(install.POD_MPI) / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "OMPI_MCA_orte_default_hostfile": str(hostfile),
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_plm_rsh_agent": str(agent),
        "PET_RDZV_CONF": "timeout=5",
    }
    bootstrap = [sys.executable, "-m", "kfp_trainjob.trainer.node.bootstrap", "mpirun", tmp_path]
    # In a network of its own, which has only loopback.
    command = [*as_host.split(), HOSTS[-1], "--unshare-net", *bootstrap]
    subprocess.run(command, env={**os.environ, **variables}, check=True, timeout=120)

    seen = [(folder / "final" / str(rank)).read_text().split() for rank in range(len(listed))]
    assert sorted(host for host, _ in seen) == sorted(f"{host}.a" for host in listed)
    assert [master for _, master in seen] == [seen[0][0]] * len(listed)
