"""Each golden sample: what a user does to store it, and which outputs are recorded."""

import dataclasses
import functools
import json
import os
import runpy
from pathlib import Path

import torch

from golden_samples import inputs, outputs
from kfp_trainjob.components import Site
from kfp_trainjob.trainer import Checkpointer, load_model
from testbed import servers

POINTS = {"shape": [4, 2]}


def recipe(recorder):
    """Two jobs of a user's recipe, and an alias with three promotions and a rollback."""
    recorder.add_code("rings.py", "ring_pipelines.py")
    recorder.expected["probe"] = POINTS

    def promote(formats, *parameters):
        words = [word for each in (f"formats={formats}", *parameters) for word in ("-p", each)]
        made = recorder.command("run", "ring_pipelines.py:promoted", *words)
        recorder.record_export(made["checkpoint"], made["model"], formats=formats.split(","))
        return made

    first = promote("onnx", "epochs=1")
    second = promote("onnx,onnx-int8,pt2,safetensors", "nodes=2", f"start={first['model']}")
    (run,) = (path for path in recorder.storage.glob("runs/*") if _made(path, second["model"]))
    recorder.expected["artifacts"] = {
        "checkpoint": recorder.relative(run / "train/checkpoint"),
        "model": recorder.relative(run / "export/model"),
        "evaluation": recorder.relative(run / "evaluate/evaluation"),
        "checkpoint_uri": recorder.relative(second["checkpoint"]),
        "model_uri": recorder.relative(second["model"]),
        "scores": second["scores"],
        "scores_of_move_1": first["scores"],
    }
    series = Path(second["checkpoint"]).with_name("steps")
    save = min(series.glob("step-*"))
    third = recorder.command("run", "ring_pipelines.py:promoted_save", "-p", f"save={save}")
    recorder.record_export(save, third["Output"], formats=["safetensors"])
    recorder.command("checkpoints", "rollback", "production")

    alias = recorder.storage / "aliases/production"
    recorder.record_every_load()
    for uri in (series, alias):
        recorder.record_load(uri)
    for uri in (second["checkpoint"], first["model"], alias):
        recorder.record_evaluation(uri)
    for key, words in (("aliases", ["aliases"]), ("history", ["history", "production"])):
        rows = recorder.command("checkpoints", *words)
        recorder.expected[key] = list(map(recorder.with_relative_uri, rows))
    with recorder.storage_put_back():
        row = recorder.command("checkpoints", "rollback", "production")
        recorder.expected["rollback"] = recorder.relative(row["uri"])


def _made(run, model_uri):
    return json.loads((run / "export/model").read_text())["uri"] == model_uri


def _record_resume(recorder, words, runs, result):
    """Record how the one run in `runs` is continued. `result` reads the resulting checkpoint."""
    (run,) = runs.iterdir()
    (job,) = recorder.storage.glob("checkpoints/*")
    about = {"command": words, "run_id": run.name, "job": job.name}
    about["runs"] = str(runs.relative_to(recorder.home))
    with recorder.storage_put_back():
        uri = recorder.command(*words, "--resume", run.name)["Output"]
        recorder.expected["resume"] = about | result(uri)


def _weights(uri, **arguments):
    state = load_model(uri, **arguments).state_dict()
    return {"weights": {name: outputs.rounded(tensor) for name, tensor in state.items()}}


def recipe_unfinished(recorder):
    recorder.add_code("rings.py", "ring_pipelines.py")
    recorder.expected["probe"] = POINTS
    words = ["run", "ring_pipelines.py:preempted"]
    recorder.command(*words, status=1)
    (series,) = recorder.storage.glob("checkpoints/*/steps")
    _record_resume(recorder, words, recorder.storage / "runs", _weights)
    recorder.record_export(series, formats=["safetensors"])
    recorder.record_evaluation(series)
    recorder.record_every_load()


def retraining(recorder):
    """Two nights: the first model is promoted, and the second is better but over the threshold."""
    recorder.add_code("rings.py", "ring_pipelines.py")
    recorder.expected["probe"] = POINTS
    (recorder.inputs / "notes.txt").write_text("The rings have not moved.\n")
    words = ["run", "ring_pipelines.py:nightly", "-p", f"data={recorder.inputs}"]
    for at_most in (100, 0):
        before = {row["uri"] for row in recorder.command("checkpoints", "list")}
        promoted = recorder.command(*words, "-p", f"at_most={at_most}")["promoted"]
        after = {row["uri"] for row in recorder.command("checkpoints", "list")}
        final, export = sorted(after - before)
        results = [recorder.relative(final), recorder.relative(export)]
        recorder.note("nights", promoted=promoted, results=results, values=recorder.predict(final))
    recorder.record_every_load()


def script(recorder):
    """A script's job with two models in one file, and a model that is not PyTorch's."""
    recorder.add_code("fit.py")
    recorder.expected["probe"] = POINTS
    work = {"code": "fit.py", "args": ["--out", "{{kfp_trainjob.output_dir}}"]}
    final = recorder.step("train", **work, model="fit:Net", model_args={"width": 6})
    for weights in ("last.pt:model", "last.pt:average"):
        recorder.record_load(final, weights=weights)
    average = {"weights": "last.pt:average"}
    onnx = recorder.record_export(final, formats=["onnx"], input_shape=[2], **average)
    recorder.record_load(onnx)
    native = recorder.record_export(final, load="fit:load_centres", input_shape=[2])
    recorder.record_evaluation(final, data="fit:test_data", **average)
    recorder.record_evaluation(native, data="fit:test_data")


def _preempt_script(recorder):
    recorder.add_code("fit.py", "script_pipeline.py")
    recorder.preempt(lambda log: "Waiting to be preempted" in log, "script_pipeline.py")

    def result(uri):
        recorder.command("checkpoints", "pull", uri, recorder.home / "pulled")
        log = (recorder.home / "pulled/logs/epochs.txt").read_text()
        return {"log": log, **_weights(uri, weights="last.pt:model")}

    return ["run", "script_pipeline.py"], result


def script_unfinished(recorder):
    words, result = _preempt_script(recorder)
    _record_resume(recorder, words, recorder.storage / "runs", result)


def script_unfinished_on_s3(recorder):
    """The sample's storage folder holds the objects that the job left in the bucket."""
    (recorder.home / "minio").mkdir()
    minio, before = servers.S3(recorder.home / "minio", "minio"), dict(os.environ)
    try:
        uri = "s3://models/golden"
        os.environ.update(minio.env, KFP_TRAINJOB_STORAGE=uri)
        words, result = _preempt_script(recorder)
        for key in minio.keys(uri):
            (recorder.storage / key).parent.mkdir(parents=True, exist_ok=True)
            minio.client.download_file("models", f"golden/{key}", str(recorder.storage / key))
        _record_resume(recorder, words, recorder.home / "cache/runs", result)
    finally:
        minio.stop()
        os.environ.clear()
        os.environ.update(before)


def checkpointer(recorder):
    """A series that a plain loop saved, with every type of value that a state may hold."""
    recorder.add_code("own_loop.py")
    loop = runpy.run_path(str(recorder.project / "own_loop.py"))
    series = recorder.storage / "series"
    loop["train"](series, until=2)
    loop["train"](series, until=5)
    with recorder.storage_put_back():
        first, values, _ = loop["train"](series, until=9)
        recorder.expected["continued"] = {"from": first, "to": 9, "values": values}
    pruned = recorder.command("checkpoints", "prune", series, "--keep", 1, "--dry-run")
    recorder.expected["pruned"] = list(map(recorder.relative, pruned))


def _fixed_network(recorder, name, params, shape):
    """A finished and an unfinished job, which start from weights that are mostly zero."""
    recorder.expected["probe"] = {"shape": [2, *shape]}
    recorder.expected["training"] = {"recipe": name, "params": params}
    elsewhere = ["--storage", recorder.home / "dense"]
    model = load_model(recorder.step("train", *elsewhere, recipe=name, params=params))
    inputs.thin_out(model, torch.from_numpy(outputs.batch({"shape": [8, *shape]})))
    start = str(recorder.storage / "thinned")
    with Checkpointer(start, {"model": model}) as saver:
        saver.save(0)

    job = {"recipe": name, "warm_start": start, "keep_checkpoints": 1}
    final = recorder.step("train", **job, params=params)
    endless = {**params, "epochs": 500}
    series = recorder.preempt_training(**job, params=endless, checkpoint_every=10)
    for uri in (final, series):
        recorder.record_load(uri)
        recorder.record_evaluation(uri)
    recorder.record_load(recorder.record_export(final, formats=["onnx"]))
    recorder.record_export(series, formats=["safetensors"])


def fashion_mnist(recorder):
    params = {"data_dir": inputs.write_idx_files(recorder.inputs / "idx"), "epochs": 1}
    params |= {"batch_size": 5, "learning_rate": 0.01}
    _fixed_network(recorder, "fashion-mnist", params, [1, 28, 28])


def images(recorder):
    params = {"data": inputs.write_image_folders(recorder.inputs / "photos"), "epochs": 1}
    params |= {"arch": "squeezenet1_1", "pretrained": False, "image_size": 32, "batch_size": 4}
    _fixed_network(recorder, "images", params, [3, 32, 32])


def text(recorder, task, method, finished):
    ids = [[3, 5, 9, 7, 24, 2, 4, 6, 17, 2], [3, 5, 10, 2, 4, 6, 15, 2, -1, -1]]
    answers = [[-1] * 7 + ids[0][7:], [-1] * 5 + ids[1][5:]]
    if task == "sft":
        ids = [list(pair) for pair in zip(ids, answers, strict=True)]
    recorder.expected["probe"] = {"ids": ids}
    params = {
        "model": inputs.write_base_model(recorder.inputs / "base", task),
        "data": inputs.write_texts(recorder.inputs / "texts", task),
    }
    params |= {"task": task, "method": method, "batch_size": 4, "learning_rate": 0.02}
    recorder.expected["training"] = {"recipe": "text", "params": params}
    job = {"recipe": "text", "keep_checkpoints": 1}
    if finished:
        uri = recorder.step("train", **job, params=params)
    else:
        uri = recorder.preempt_training(**job, params={**params, "epochs": 200})
    recorder.record_load(uri)
    recorder.record_evaluation(uri)
    with_onnx = (task, method) == ("classification", "full")
    made = recorder.record_export(uri, formats=["transformers", *["onnx"] * with_onnx])
    recorder.record_load(made)


def keras(recorder):
    recorder.add_code("with_keras.py")
    recorder.expected["probe"] = POINTS
    final = recorder.step("train", kind="TFJob", code="with_keras.py")
    made = recorder.record_export(final, formats=["savedmodel", "keras", "onnx"])
    recorder.record_evaluation(final, data="with_keras:test_data")
    recorder.record_evaluation(made, data="with_keras:test_data", weights="savedmodel")


def sites(recorder):
    """Site files with what `Site.load` made of them, and which of their strings reached a job."""
    recorder.add_code("site_pipeline.py")
    del os.environ["KFP_TRAINJOB_STORAGE"]
    # As PowerShell and older Notepads save them.
    encodings = {"utf-16": "utf-16", "windows-1252": "cp1252"}
    used = set()
    for source in sorted(Path(__file__).with_name("sites").glob("*.toml")):
        path, encoding = recorder.project / source.name, encodings.get(source.stem)
        content = source.read_text("utf-8")
        path.write_text(content, encoding or "utf-8", newline="\r\n" if encoding else "\n")
        settings, defaults = dataclasses.asdict(Site.load(path)), dataclasses.asdict(Site())
        used |= {name for name in settings if settings[name] != defaults[name]}
        words = ["jobs", "render", "site_pipeline.py", "--trainer", "v2.3", "--site", path]
        rendered = outputs.leaves(recorder.command(*words))
        given = {name: value for name, value in settings.items() if value != defaults[name]}
        in_job = sorted(outputs.leaves(list(given.values())) & rendered)
        recorder.note("sites", file=path.name, settings=given, in_job=in_job)
    if unused := defaults.keys() - used:
        raise ValueError(f"No site file sets {', '.join(sorted(unused))}.")
    os.environ["KFP_TRAINJOB_STORAGE"] = str(recorder.storage)


SAMPLES = {
    "recipe": recipe,
    "recipe-unfinished": recipe_unfinished,
    "retrain": retraining,
    "script": script,
    "script-unfinished": script_unfinished,
    "script-unfinished-s3": script_unfinished_on_s3,
    "checkpointer": checkpointer,
    "fashion-mnist": fashion_mnist,
    "images": images,
    # Each method is there for both tasks, and both finished and unfinished.
    **{
        f"text-{task}-{method}{'' if finished else '-unfinished'}": functools.partial(
            text, task=task, method=method, finished=finished
        )
        for task, method, finished in [
            ("classification", "full", True),
            ("classification", "lora", False),
            ("classification", "osft", True),
            ("sft", "full", False),
            ("sft", "lora", True),
            ("sft", "osft", False),
        ]
    },
    "keras": keras,
    "sites": sites,
}
