"""Bad input exits 2 before any job starts, with a sentence that names the fix."""

import os
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import cli, pipeline_file, write
from kfp_trainjob.cli import parameters


def refusal(*arguments, cwd, **options):
    done = cli(*arguments, cwd=cwd, status=2, **options)
    assert done.stdout == ""
    assert "Starting job" not in done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["clasifier"], "Did you mean 'classifier'?"),
        (["nowhere.py"], "There is no file nowhere.py"),
        (["classifier", "-p", "epoch=1"], "no parameter 'epoch'. Did you mean 'epochs'?"),
        (["classifier", "-p", "epochs"], "-p NAME=VALUE"),
        (["classifier", "-p", "epochs=1.5"], "Give a whole number"),
        (["classifier", "-p", "num_nodes=0"], "num_nodes is 0. Give a whole number, 1 or more."),
        (["classifier", "-p", "memory=16GB"], 'write "16Gi"'),
        (["classifier", "-p", "formats=onnx,tflite"], "onnx-int8, pt2, safetensors"),
        (["classifier", "-p", "data_dir=nowhere"], "There is no train-images-idx3-ubyte"),
        (["classifier", "--storage", "/dev/null/x"], "is not writable"),
        (["classifier", "--storage", "gs://bucket"], "Use a folder, pvc://claim/path or s3://"),
        (["classifier", "--storage", "s3://bucket/x"], "Set AWS_ACCESS_KEY_ID"),
        (["classifier", "--site", "nowhere.toml"], "Cannot read the site file"),
        (["classifier", "--cluster"], "No storage is set"),
        (["classifier", "--cluster", "--storage", "here"], "pods cannot reach the folder"),
    ],
)
def test_the_command_line(arguments, expected, tmp_path):
    assert expected in refusal("run", *arguments, cwd=tmp_path)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("train(recipe='fashion')", "Did you mean 'fashion-mnist'?"),
        ("train(code='trian.py')", "Did you mean 'train.py'?"),
        ("train(code='big', entry='main.py')", "Its largest files: weights.bin (70 KiB)"),
    ],
)
def test_the_pipeline_file(call, expected, tmp_path):
    write(tmp_path, "train.py", "")
    write(tmp_path, "big/main.py", "")
    (tmp_path / "big" / "weights.bin").write_bytes(random.Random(0).randbytes(70 * 1024))
    pipeline_file(tmp_path, f"@dsl.pipeline\ndef p():\n    {call}")
    message = refusal("run", "pipe.py", cwd=tmp_path)
    assert message.startswith("error: pipe.py, line 5: ")
    assert expected in message


def test_a_truncated_test_file_stops_the_run_before_training(small_data, tmp_path):
    path = shutil.copytree(small_data, tmp_path / "data") / "t10k-images-idx3-ubyte.gz"
    os.truncate(path, path.stat().st_size // 2)
    message = refusal("run", "classifier", "-p", "data_dir=data", cwd=tmp_path)
    assert f"{path} cannot be used: it is truncated. Copy the four" in message


def test_a_missing_bucket_is_named(minio, tmp_path):
    message = refusal(
        "run", "classifier", "--storage", "s3://absent/x", cwd=tmp_path, env=minio.env
    )
    assert "Create the bucket" in message


def test_no_kubernetes_context(tmp_path):
    pipeline_file(tmp_path, "@dsl.pipeline\ndef p():\n    train(command=['true'])")
    message = refusal("run", "pipe.py", "--cluster", "--storage", "pvc://models", cwd=tmp_path)
    assert "Set KUBECONFIG" in message


def test_a_mistake_in_the_pipeline_file_shows_the_users_line(tmp_path):
    pipeline_file(tmp_path, "@dsl.pipeline\ndef p():\n    train(nodes=2)")
    log = cli("compile", "pipe.py", "-o", "p.yaml", cwd=tmp_path, status=2).stderr
    assert "train(nodes=2)" in log
    assert "unexpected keyword argument 'nodes'" in log
    assert not (tmp_path / "p.yaml").exists()


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("3", "NUMBER_DOUBLE", 3.0),
        ("1e-3", "NUMBER_DOUBLE", 0.001),
        ("False", "BOOLEAN", False),
        ("007", "STRING", "007"),
        ("onnx, pt2", "LIST", ["onnx", "pt2"]),
        ("1,28,28", "LIST", [1, 28, 28]),
        ('{"a": [1]}', "STRUCT", {"a": [1]}),
    ],
)
def test_a_value_is_read_by_its_declared_type(text, kind, value):
    assert repr(parameters.parse(text, kind)) == repr(value)


@given(st.text(), st.sampled_from(["NUMBER_INTEGER", "NUMBER_DOUBLE", "LIST", "STRUCT"]))
def test_any_text_is_a_value_of_its_type_or_is_refused(text, kind):
    expected = {"NUMBER_INTEGER": int, "NUMBER_DOUBLE": float, "LIST": list, "STRUCT": dict}
    try:
        value = parameters.parse(text, kind)
    except ValueError:
        return
    assert type(value) is expected[kind]
