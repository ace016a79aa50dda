"""Retrains an image classifier when its data has changed. Made to recur."""

from typing import NamedTuple

from kfp import dsl

from kfp_trainjob import components

__all__ = ["retrain"]


class Outputs(NamedTuple):
    trained: bool
    promoted: bool
    reason: str
    model_uri: str


@dsl.pipeline(name="retrain", display_name="Retrain an image classifier")  # type: ignore[untyped-decorator]
def retrain(
    data_dir: str = "",
    alias: str = "production",
    at_least: float = 0.8,
    beat_current: bool = True,
    warm_start: bool = True,
    force: bool = False,
    keep: int = 3,
    epochs: int = 3,
    num_nodes: int = 2,
    gpus: int = 0,
    memory: str = "4Gi",
    batch_size: int = 100,
    learning_rate: float = 0.1,
    seed: int = 0,
    formats: list = ["onnx"],  # type: ignore[type-arg]  # noqa: B006
) -> Outputs:
    """Trains again if code, parameters or data have changed, and promotes a better model.

    Args:
        data_dir: A folder or pvc:// path with the four Fashion-MNIST files. Empty fetches them.
        alias: The name of the model in use. Training starts from it, and a better one takes it.
        at_least: The lowest accuracy that is promoted, from 0 to 1.
        beat_current: A new model must also beat the one in use, on the same test images.
        warm_start: Start from the weights of the model in use, and not from scratch.
        force: Train although nothing has changed.
        keep: How many runs' results stay, beside those that the alias has lately named.
        epochs: Passes over the training images.
        num_nodes: Training nodes.
        gpus: GPUs for each node. 0 asks for none.
        memory: Memory for each node, such as 16Gi.
        batch_size: Images in one step on each process.
        learning_rate: The peak learning rate.
        seed: Fixes the initial weights and the order of the images.
        formats: Any of onnx, pt2 and safetensors.
    """
    outcome = components.retrain(
        data=data_dir,
        train={
            "recipe": "fashion-mnist",
            "params": {
                "epochs": epochs,
                "batch_size": batch_size,
                "learning_rate": learning_rate,
                "seed": seed,
                "data_dir": data_dir,
            },
            "num_nodes": num_nodes,
            "resources_per_node": {"gpu": gpus, "memory": memory},
        },
        export={"formats": formats},
        promote={"metric": "accuracy", "at_least": at_least, "beat_current": beat_current},
        alias=alias,
        warm_start=warm_start,
        force=force,
        keep=keep,
    )
    return Outputs(*outcome)
