"""A local job listens on loopback only. It reads its own processes' sockets from /proc."""

import sys

import pytest

from helpers import cli, pipeline_file, write

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"),
]

SCRIPT = """
    import contextlib, os, pathlib
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    own, pid = set(), os.getpid()
    while "trainer.node.bootstrap" not in pathlib.Path(f"/proc/{pid}/cmdline").read_text():
        for link in pathlib.Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                own.add(os.readlink(link))
        pid = int(pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    for table in pathlib.Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                address, port = row[1].split(":")
                print("listens", address, int(port, 16) == int(os.environ["MASTER_PORT"]))
    dist.barrier()
    open(os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/model.txt", "w").write("x")
"""


@pytest.mark.parametrize(
    "arguments",
    [
        "env={'GLOO_SOCKET_IFNAME': 'eth7'}",
        pytest.param("num_nodes=2, min_nodes=2", marks=pytest.mark.slow),
        pytest.param("command=['torchrun', '--standalone', 't.py']", marks=pytest.mark.slow),
    ],
)
def test_the_store_and_gloo_listen_on_loopback(arguments, tmp_path):
    write(tmp_path, "t.py", SCRIPT)
    pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    train(code='t.py', {arguments})")
    log = cli("run", "pipe.py", cwd=tmp_path, fresh=True).stderr
    found = {tuple(line.split()[-2:]) for line in log.splitlines() if " listens " in line}
    assert found == {("0100007F", "True"), ("0100007F", "False")}
