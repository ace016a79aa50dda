"""A training loop that survives preemption: `kfp-trainjob run own_loop.py`."""

import torch
import torch.distributed as dist
from kfp import dsl

from kfp_trainjob.components import train
from kfp_trainjob.trainer import Checkpointer, ResumableLoader


def net():
    return torch.nn.Linear(2, 1)


def fit(epochs):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    points = torch.rand(1000, 2)
    data = torch.utils.data.TensorDataset(points, points.sum(1, keepdim=True))
    model = torch.nn.parallel.DistributedDataParallel(net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

    loader = ResumableLoader(data, batch_size=50, epochs=epochs)
    state = {"model": model, "optimizer": optimizer, "data": loader}
    with Checkpointer("checkpoints", state, every="5m") as checkpointer:
        step = checkpointer.restore() or 0
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            step += 1
            checkpointer.step(step, loss=loss)
    dist.destroy_process_group()


@dsl.pipeline
def own_loop(epochs: int = 5) -> str:
    trained = train(code=fit, params={"epochs": epochs}, model=net, num_nodes=2)
    return trained.outputs["checkpoint_uri"]
