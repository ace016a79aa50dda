"""Inputs past a limit are refused, in little memory and CPU time."""

import json
import subprocess
import sys

import pytest

from helpers import ROOT, pipeline_file, write
from kfp_trainjob.components import _steps
from messages import assert_error

SITE = 'storage = "s3://models/a"\nrequirement = "./a.whl"\n'
CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
from kfp_trainjob.client.cli.main import main
print(json.dumps([main(words) for words in json.load(sys.stdin)]))
"""


def refusals(folder, *commands):
    """Run the commands in one capped process, and return the error of each."""
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(commands),
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == json.dumps([2] * len(commands)), done.stderr[-2000:]
    return [line for line in done.stderr.splitlines() if line.startswith("error: ")]


def test_large_parameters_are_refused_before_the_first_step(tmp_path):
    write(tmp_path, "site.toml", SITE)
    pipeline_file(
        tmp_path,
        """
        @dsl.pipeline
        def p(a: str, b: str):
            train(command=["true"], params={"a": a, "b": b})
        """,
    )
    given = ["pipe.py", "--site", "site.toml", "-p", "a=" + "x" * 10**5, "-p", "b=" + "x" * 10**5]
    commands = ["run", "jobs render --trainer v2.1", "schedule --every 1h --dry-run"]
    for error in refusals(tmp_path, *([*each.split(), *given] for each in commands)):
        assert_error(error, "params", "48 KiB")
    assert not (tmp_path / "kfp-trainjob-runs").exists()


def test_a_step_refuses_a_large_value_from_the_ui(capsys):
    inputs = {
        "arguments": json.dumps({"command": ["x"], "args": {"$input": "given"}}),
        "given": ["x" * 50_000],
    }
    with pytest.raises(SystemExit, match="2"):
        _steps.run_step("train", inputs, contract=_steps.CONTRACT)
    assert_error(capsys.readouterr().err, "args", "48 KiB")


def test_deep_keys_and_nested_aliases_are_refused(tmp_path):
    keys = ["patch" + ".a" * 20_000 + "=1", "[patch" + ' . "a"' * 9_000 + "]"]
    sites = [write(tmp_path, f"{i}.toml", text).name for i, text in enumerate(keys)]
    nested = ["&a0 [x]", *(f"&a{i} [{','.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12))]
    values = [f"[{', '.join(nested)}]", "&a [*a]", "[" * 500 + "]" * 500]
    text = (ROOT / "pipelines" / "classifier.yaml").read_text()
    files = [
        write(tmp_path, f"{i}.yaml", text.replace("defaultValue: ''", f"defaultValue: {v}", 1)).name
        for i, v in enumerate(values)
    ]
    errors = refusals(
        tmp_path,
        *(["jobs", "render", name] for name in files),
        *(["compile", "classifier", "--site", name, "-o", "out.yaml"] for name in sites),
    )
    facts = ["100,000", "alias", 100, 32, 32]
    for error, name, fact in zip(errors, [*files, *sites], facts, strict=True):
        assert_error(error, name, fact)


def test_text_that_is_full_of_near_secrets_is_searched_in_linear_time(tmp_path):
    near = ["a_token", "token=$", "://a:", "password: '${", "--api-key ", "$", "{a", "<a", "A"]
    for number, piece in enumerate(near):
        write(tmp_path, f"src/{number}.sh", piece * (200_000 // len(piece)))
        write(tmp_path, f"src/{number}.txt", "x" + piece * (200_000 // len(piece)))
    write(tmp_path, "src/z.yaml", "password: MADEUP_last")
    pipeline_file(tmp_path, "@dsl.pipeline\ndef p():\n    train(code='src', command=['true'])")
    (error,) = refusals(tmp_path, ["compile", "pipe.py", "-o", "out.yaml"])
    assert_error(error, "z.yaml")
