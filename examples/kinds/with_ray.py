"""Ray Train with torch. The driver puts the workers' result into the output folder."""

import os
import tempfile

import points
import torch


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)


def work():
    from ray import train

    context = train.get_context()
    xy, labels = map(torch.tensor, points.make(1000, seed=context.get_world_rank()))
    line = Line()
    model, optimizer = train.torch.prepare_model(line), torch.optim.SGD(line.parameters(), 1.0)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(xy), labels).backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(line.state_dict(), os.path.join(folder, "model.pt"))
        saved = train.Checkpoint(folder) if context.get_world_rank() == 0 else None
        train.report({"workers": context.get_world_size()}, checkpoint=saved)


if __name__ == "__main__":
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    result = TorchTrainer(
        work,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(name="line", storage_path=os.environ["KFP_TRAINJOB_SHARED_URI"]),
    ).fit()
    print(f"Trained on {result.metrics['workers']} workers.")
    result.checkpoint.to_directory(os.environ["KFP_TRAINJOB_OUTPUT_DIR"])
