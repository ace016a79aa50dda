"""A ResNet from JPEGs, against torchvision's ImageFolder and against our own step alone."""

import json
import os

import synthetic

from gpu.bench import Bench
from gpu.results import Comparison, Findings
from measure import Log


def run(bench: Bench) -> Findings:
    size = bench.size
    photos = synthetic.write_photos(
        bench.folder / "photos", train=size.photos, held_out=size.photo_batch
    )
    params = {"data": str(photos), "arch": size.arch, "pretrained": False, "epochs": 2}
    params |= {"image_size": size.photo_side, "batch_size": size.photo_batch}
    workers = max(len(os.sched_getaffinity(0)) - 1, 1)  # Every core that the training leaves.
    plain = [photos / "train", "--arch", size.arch, "--side", size.photo_side]
    plain += ["--batch-size", size.photo_batch, "--workers", workers]
    alone = ["--recipe", "images", "--params", json.dumps(params), "--batches", 8]
    logs = bench.in_turns(
        {
            "ours": lambda: bench.train("images", params),
            "alone": lambda: bench.baseline("compute_only.py", *alone),  # It reuses our pack.
            "plain": lambda: bench.baseline("image_folder.py", *plain),
        }
    )

    def rates(turns: list[Log], start: str, end: str) -> list[float]:
        return [size.photos / log.between(start, end) for log in turns]

    steps = size.photos // size.photo_batch
    first = rates(logs["ours"], "Reading", f"step {steps}/")
    second = rates(logs["ours"], f"step {steps}/", f"step {2 * steps}/")
    work = f"{size.arch} on {size.photos:,} JPEGs, images a second in epoch"
    loader = f"`ImageFolder` with `num_workers={workers}`"
    return Findings(
        [
            Comparison(f"{work} 1", loader, first, rates(logs["plain"], "Reading", "Epoch 1")),
            Comparison(f"{work} 2", loader, second, rates(logs["plain"], "Epoch 1", "Epoch 2")),
            Comparison(
                f"{work} 2", "Our step alone", second, rates(logs["alone"], "Epoch 1", "Epoch 2")
            ),
        ]
    )
