"""A user's script that knows nothing of kfp-trainjob, and continues from its own files."""

import argparse
import json
import random
import sys
import time
from pathlib import Path

import numpy
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, points):
        return self.layers(points)


def points(size, seed):
    generator = random.Random(seed)
    xy = torch.tensor([[generator.random(), generator.random()] for _ in range(size)])
    return xy, (xy[:, 0] > xy[:, 1]).long()


def test_data():
    return tuple(part.numpy() for part in points(50, seed=2))


def load_centres(folder, **_):
    centres = numpy.array(json.loads(Path(folder, "centres.json").read_text()))
    return lambda batch: -numpy.square(numpy.asarray(batch)[:, None] - centres).sum(2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path)
    parser.add_argument("--preempt-at", type=int)
    options = parser.parse_args()
    torch.manual_seed(0)
    model, (xy, labels) = Net(width=6), points(50, seed=1)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    parts = {"model": model, "average": average, "optimizer": optimizer}
    last, log, done = options.out / "last.pt", options.out / "logs/epochs.txt", 0
    log.parent.mkdir(exist_ok=True)
    lines = log.read_text().splitlines() if log.exists() else []
    if last.exists():
        saved = torch.load(last)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["epoch"]
        lines.append(f"continuing the file of {int(last.stat().st_mtime)}")
    for epoch in range(done + 1, 7):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(xy), labels).backward()
        optimizer.step()
        average.update_parameters(model)
        torch.save({"epoch": epoch, **{name: parts[name].state_dict() for name in parts}}, last)
        lines.append(f"epoch {epoch}")
        log.write_text("\n".join(lines))
        if epoch == options.preempt_at:
            print("Waiting to be preempted", flush=True)
            time.sleep(20)
            sys.exit("No preemption came.")
    centres = [xy[labels == label].mean(0).tolist() for label in (0, 1)]
    (options.out / "centres.json").write_text(json.dumps(centres))


if __name__ == "__main__":
    main()
