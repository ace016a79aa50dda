"""Searches for an image classifier's best parameters."""

from typing import NamedTuple

from kfp import dsl

from kfp_trainjob import components

__all__ = ["sweep"]


class Outputs(NamedTuple):
    accuracy: float
    params: dict  # type: ignore[type-arg]
    checkpoint_uri: str
    model_uri: str


@dsl.pipeline(name="sweep", display_name="Parameter sweep")  # type: ignore[untyped-decorator]
def sweep(
    space: dict = {"learning_rate": [0.03, 0.1], "batch_size": [50, 100]},  # type: ignore[type-arg]  # noqa: B006
    trials: int = 0,
    data: str = "fashion-mnist",
    arch: str = "",
    epochs: int = 3,
    num_nodes: int = 1,
    gpus: int = 0,
    memory: str = "4Gi",
    seed: int = 0,
    data_dir: str = "",
    encoding: str = "",
) -> Outputs:
    """Trains two trials at a time, chooses on validation data, and scores and exports the winner.

    Args:
        space: For each parameter of the images recipe, a list of values or a min and a max.
        trials: How many points to draw at random. 0 runs the whole grid.
        data: As in the classifier pipeline, or fashion-mnist.
        arch: A torchvision or timm model. Empty is resnet18, or a small CNN for the MNIST sets.
        epochs: Passes over the training images.
        num_nodes: Nodes for each trial.
        gpus: GPUs for each node. 0 asks for none.
        memory: Memory for each node, such as 16Gi.
        seed: Fixes the search and the initial weights.
        data_dir: A folder or pvc:// path with a named set's files. Empty fetches them.
        encoding: Of class folders' names that are not UTF-8, such as gb18030. Empty detects it.
    """
    params = {"data": data, "arch": arch, "epochs": epochs, "seed": seed, "data_dir": data_dir}
    params["encoding"] = encoding
    size = {"num_nodes": num_nodes, "resources_per_node": {"gpu": gpus, "memory": memory}}
    best = components.sweep(
        train={"recipe": "images", "params": params, **size}, space=space, trials=trials, seed=seed
    )
    return Outputs(
        accuracy=components.evaluate(checkpoint=best.checkpoint_uri).outputs["score"],
        params=best.params,
        checkpoint_uri=best.checkpoint_uri,
        model_uri=components.export(checkpoint=best.checkpoint_uri).outputs["model_uri"],
    )
