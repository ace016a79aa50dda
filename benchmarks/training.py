"""The recipes beside the scripts that they replace: `make bench-training`.

Every side is a whole command, and its phases are timed by when its lines arrive.
Usage: training.py [fashion] [compiled] [images] [text]
"""

import csv
import gzip
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import synthetic

import measure
from helpers import pipeline_file, write
from measure import BASELINES, COMMAND, Log, in_turns, report, spread, torchrun
from testbed import install, reviews

TURNS = 3
THREADS = max(len(os.sched_getaffinity(0)) // 2, 1)  # As `run` gives each of two nodes.
SEEN, LAST_SAVE = 3 * 60_000, "Saved step 900 "
PHOTOS, TEXTS, MAX_LENGTH = 256, 192, 128


def guide(folder: Path) -> Log:
    (raw := folder / "FashionMNIST" / "raw").mkdir(parents=True, exist_ok=True)
    for path in (install.CACHE / "fashion-mnist").glob("*.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return Log(*torchrun(2, BASELINES / "guide.py", folder), cwd=folder, OMP_NUM_THREADS=THREADS)


def rates(logs: list[Log], end: str) -> list[float]:
    return [SEEN / log.between("Training on", end) for log in logs]


def fashion(folder: Path) -> None:
    site = write(folder, "site.toml", "checkpoint_every = 300")  # Each epoch.
    alone = torchrun(2, BASELINES / "compute_only.py")
    sides = {
        "ours": lambda: Log(*COMMAND, "run", "classifier", "--site", site, cwd=folder),
        "guide": lambda: guide(folder),
        "alone": lambda: Log(*alone, cwd=folder, OMP_NUM_THREADS=THREADS),
    }
    logs = in_turns(sides, TURNS)
    ours = rates(logs["ours"], LAST_SAVE)
    report("Fashion-MNIST, images a second", ours, rates(logs["guide"], "Done"), at_least=1.8)
    report("The same against our step alone", ours, rates(logs["alone"], "Done"), at_least=0.9)
    whole, script = ([log.seconds for log in logs[name]] for name in ("ours", "guide"))
    report("Seconds for the whole pipeline, against the script", whole, script, at_most=1)
    print("Accuracy:", spread([log.number_after("accuracy ") for log in logs["ours"]]))


COMPILED = """
    import dataclasses
    from kfp_trainjob.trainer import recipe

    def compiled():
        return dataclasses.replace(recipe.build("fashion-mnist", {}), compile=True)
"""


def compiled(folder: Path) -> None:
    write(folder, "mine.py", COMPILED)
    call = 'train(code="mine.py", recipe="mine:compiled", num_nodes=2, checkpoint_every=300)'
    body = f'@dsl.pipeline\ndef p():\n    evaluate(checkpoint={call}.outputs["checkpoint"])'
    pipeline = pipeline_file(folder, body)

    def ours() -> Log:
        with tempfile.TemporaryDirectory() as cache:
            return Log(*COMMAND, "run", pipeline, cwd=folder, TORCHINDUCTOR_CACHE_DIR=cache)

    logs = in_turns({"ours": ours, "guide": lambda: guide(folder)}, TURNS)
    later = [SEEN * (1 - 18 / 900) / log.between("step 18/", LAST_SAVE) for log in logs["ours"]]
    report("Images a second once compiled", later, rates(logs["guide"], "Done"), at_least=2.5)
    report("The same with compiling", rates(logs["ours"], LAST_SAVE), rates(logs["guide"], "Done"))
    print("Accuracy:", spread([log.number_after("accuracy ") for log in logs["ours"]]))


def images(folder: Path) -> None:
    """Ours also validates and saves after each epoch, on 8 images."""
    synthetic.write_photos(folder / "photos", train=PHOTOS, held_out=8)
    params = {"data": str(folder / "photos"), "pretrained": False, "epochs": 2}
    body = f'@dsl.pipeline\ndef p():\n    train(recipe="images", params={params}, num_nodes=2)'
    pipeline, steps = pipeline_file(folder, body), PHOTOS // 64

    def ours() -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as cache:
            log = Log(*COMMAND, "run", pipeline, cwd=folder, KFP_TRAINJOB_CACHE=cache)
        shutil.rmtree(folder / "kfp-trainjob-runs")
        return epochs(log, f"step {steps}/", f"step {2 * steps}/")

    def plain() -> tuple[float, float]:
        command = torchrun(2, BASELINES / "image_folder.py", folder / "photos" / "train")
        return epochs(Log(*command, cwd=folder, OMP_NUM_THREADS=THREADS), "Epoch 1", "Epoch 2")

    def epochs(log: Log, first: str, second: str) -> tuple[float, float]:
        return PHOTOS / log.between("Reading", first), PHOTOS / log.between(first, second)

    found = in_turns({"ours": ours, "plain": plain}, TURNS)
    for epoch in (0, 1):
        own, other = ([each[epoch] for each in found[name]] for name in ("ours", "plain"))
        report(f"ResNet-18, images a second in epoch {epoch + 1}", own, other, at_least=1)


def text(folder: Path) -> None:
    """From the end of the first step to the end of the last, in one process."""
    rows, model, steps = reviews.read(TEXTS // 2 + 20), install.PRETRAINED[1], TEXTS // 16
    random.Random(0).shuffle(rows)
    (folder / "reviews").mkdir()
    for part, own in (("train", rows[:TEXTS]), ("val", rows[TEXTS:-20]), ("test", rows[-20:])):
        with (folder / "reviews" / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *(row.values() for row in own)])
    params = {
        "model": model,
        "data": str(folder / "reviews"),
        "max_length": MAX_LENGTH,
        "epochs": 1,
    }
    body = f'@dsl.pipeline\ndef p():\n    train(recipe="text", params={params})'

    def rate(*command: object) -> float:
        log = Log(*command, cwd=folder, HF_HOME=install.HUB, HF_HUB_OFFLINE=1)
        shutil.rmtree(folder / "kfp-trainjob-runs", ignore_errors=True)
        return (TEXTS - 16) / log.between("step 1/", f"step {steps}/")

    stock = [sys.executable, BASELINES / "hf_trainer.py", model, "reviews/train.csv", MAX_LENGTH]
    sides = {
        "ours": lambda: rate(*COMMAND, "run", pipeline_file(folder, body)),
        "padded": lambda: rate(*stock, "max_length"),
        "dynamic": lambda: rate(*stock, "longest"),
    }
    found = in_turns(sides, TURNS)
    what = "DistilBERT, texts a second, against"
    report(f"{what} padding to {MAX_LENGTH}", found["ours"], found["padded"], at_least=2)
    report(f"{what} dynamic padding", found["ours"], found["dynamic"], at_least=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure.main(fashion, compiled, images, text, folder=Path(scratch))
