"""What is printed for kubectl or for a shell keeps users' text as it is."""

import html
import itertools
import json
import re
import shutil
import subprocess

import pytest
import yaml

from helpers import commit_export, pipeline_file
from kfp_trainjob.client.cli import tables
from kfp_trainjob.client.cli.main import main
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.launcher.kube import yaml_output
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed

TRICKY = ["y", "N", "1e-4", "1234e56", "0o7", "0O7", "0X1F", "0B1", "-0b1", "08", "1_0e3", "+.5"]
TRICKY += ["1.E3", "-_1", "on", "~", "", "<<", "=", ".Inf", "2001-1-1", "1:2", "a: b", "é\x85\n "]


def read_by_kubectl(text):
    if not (kubectl := shutil.which("kubectl")):
        pytest.skip("It needs kubectl, which it runs without a cluster.")
    command = [kubectl, "annotate", "--local", "-f", "-", "read=yes", "-o", "json"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads("[" + done.stdout.replace("\n}\n{", "\n},{") + "]")


def test_kubectl_reads_each_string_as_that_string():
    short = (itertools.product("0178eExob_+-.", repeat=length) for length in (1, 2, 3))
    words = [*TRICKY, *map("".join, itertools.chain(*short))]
    spec = {"values": [*words, 1, 1e-4, True], "keys": {word: word for word in words}}
    body = {"apiVersion": "example.com/v1", "kind": "Sample", "metadata": {"name": "a"}}
    text = yaml_output.as_yaml([body | {"spec": spec}])
    assert yaml.safe_load(text)["spec"] == spec
    assert read_by_kubectl(text)[0]["spec"] == spec


@pytest.mark.parametrize("command", ["render", "compile"])
def test_rendered_jobs_and_compiled_manifests_quote_what_go_would_convert(
    command, tmp_path, capsys
):
    body = """
        @dsl.pipeline
        def p(commit: str = "1234e56", rate: str = "1e-4", confirm: str = "y"):
            train(command=["true"], env={"LR": rate, "CONFIRM": confirm}, labels={"commit": commit})
    """
    path, output = str(pipeline_file(tmp_path, body)), tmp_path / "out.yaml"
    if command == "render":
        assert main(["jobs", "render", path, "--storage", "pvc://m", "--trainer", "v2.1"]) == 0
        text = capsys.readouterr().out
    else:
        assert main(["compile", path, "--manifests", "-o", str(output)]) == 0
        text = output.read_text()
    scalars = [each for each in yaml.scan(text) if isinstance(each, yaml.ScalarToken)]
    found = {(each.value, each.plain) for each in scalars if each.value in TRICKY[:4]}
    assert found == {("1234e56", False), ("1e-4", False), ("y", False)}


def test_the_command_in_a_report_can_be_pasted(tmp_path):
    uri = commit_export(tmp_path / "my  runs' $HOME;", "a")
    page = bytes(pages.export(Committed.open(uri))).decode()
    command = html.unescape(re.search("kfp-trainjob (reproduce[^<]*)", page)[1])
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    assert words.splitlines() == ["reproduce", uri]


def test_a_table_keeps_spaces_and_one_line_for_each_row(capsys):
    tables.show([{"uri": "/my  runs/a\xa0b", "why": "a\r\nb"}], ["uri", "why"], as_json=False)
    assert capsys.readouterr().out.splitlines()[1:] == ["/my  runs/a\xa0b  a b"]


def test_a_table_shows_text_that_looks_like_a_number_as_it_is(capsys):
    names = ["1e5", "007", "0.10", "1,000", "nan", "True", " 1"]
    tables.show([{"run": name, "n": 1} for name in names], ["run", "n"], as_json=False)
    assert capsys.readouterr().out.splitlines()[1:] == [f"{name:<5}  1" for name in names]
