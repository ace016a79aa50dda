"""The example, on the real Training Hub.

Its workers need CUDA, so a worker for the CPU stands in for them, and its checks for a GPU and for
flash-attn get made-up answers. The rest is real: the checks of its arguments, its tokenising, and
the torchrun that it starts from the job's variables.
"""

import json
import os
from pathlib import Path

import pytest

from helpers import ROOT, cli, write
from testbed import install, servers, tiny_models

WORKER = """
    import json, os, sys
    import torch.distributed as dist

    pairs = (word[2:].split("=", 1) for word in sys.argv[1:] if "=" in word)
    given = {name.replace("-", "_"): value for name, value in pairs}
    dist.init_process_group("gloo")
    with open(given["data_path"]) as file:
        ids = [json.loads(line)["input_ids"] for line in file]
    with open(os.path.join(given["output_dir"], "seen.json"), "x") as file:
        json.dump({"ranks": dist.get_world_size(), "ids": ids, "given": given}, file)
"""
HAS_A_GPU = """
    import sys

    if "function" in sys.orig_argv:
        import torch

        torch.cuda.get_device_capability = lambda *_: (9, 0)
        torch.cuda.get_device_properties = lambda *_: type("Card", (), {"gcnArchName": ""})
"""
TORCHRUN = """
    #!{python}
    import sys
    from torch.distributed import run

    run.main([{worker!r} if word.endswith(".py") else word for word in sys.argv[1:]])
"""


@pytest.mark.parametrize("method", ["sft", "osft"])
def test_it_prepares_the_chats_and_starts_the_ranks_once(method, tmp_path):
    python = servers.installed(install.TRAINING_HUB) / "bin" / "python"
    worker = str(write(tmp_path, "worker.py", WORKER))
    write(tmp_path, "bin/torchrun", TORCHRUN.format(python=python, worker=worker)).chmod(0o755)
    model = tiny_models.llama(tmp_path / "model")
    chats = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "No."}]
        for n in range(16)
    ]
    data = write(tmp_path, "a.jsonl", "\n".join(json.dumps({"messages": c}) for c in chats))

    # The example prepares its data in /dev/shm, which a pod has to itself.
    own_shm = ["--dev-bind", "/", "/", "--tmpfs", "/dev/shm"]
    words = ["run", ROOT / "examples/hub_tuning.py", "--json"]
    words += [f"-pmodel={model}", f"-pdata={data}", f"-pmethod={method}"]
    env = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    env["PYTHONPATH"] = str(write(tmp_path, "site/sitecustomize.py", HAS_A_GPU).parent)
    write(tmp_path, "site/flash_attn.py", "")
    env["HF_DATASETS_CACHE"] = str(tmp_path / "datasets")
    done = cli(
        *[*own_shm, python, "-m", "kfp_trainjob.client.cli", *words],
        cwd=tmp_path,
        env=env,
        command=servers.program("bwrap"),
    )

    seen = json.loads(Path(json.loads(done.stdout)["Output"], "seen.json").read_text())
    assert (seen["ranks"], seen["given"]["model_name_or_path"]) == (1, str(model))
    texts = sorted(map(tiny_models.tokenizer().decode, seen["ids"]))
    assert texts == sorted(f"[user]{n}?<end>[assistant]No.<end>" for n in range(16))
