"""Trains, evaluates and exports an image classifier."""

from typing import NamedTuple

from kfp import dsl

from kfp_trainjob.components import evaluate, export, train

__all__ = ["classifier"]


class Outputs(NamedTuple):
    accuracy: float
    checkpoint_uri: str
    model_uri: str


@dsl.pipeline(name="classifier", display_name="Image classifier")  # type: ignore[untyped-decorator]
def classifier(
    epochs: int = 3,
    num_nodes: int = 2,
    gpus: int = 0,
    memory: str = "4Gi",
    batch_size: int = 100,
    learning_rate: float = 0.1,
    seed: int = 0,
    data_dir: str = "",
    formats: list = ["onnx"],  # type: ignore[type-arg]  # noqa: B006
) -> Outputs:
    """Trains a CNN on Fashion-MNIST, scores it on the test set and exports it.

    Args:
        epochs: Passes over the training images.
        num_nodes: Training nodes.
        gpus: GPUs for each node. 0 asks for none.
        memory: Memory for each node, such as 16Gi.
        batch_size: Images in one step on each process.
        learning_rate: The peak learning rate.
        seed: Fixes the initial weights and the order of the images.
        data_dir: A folder or pvc:// path with the four data files. Empty fetches them.
        formats: Any of onnx, pt2 and safetensors.
    """
    trained = train(
        recipe="fashion-mnist",
        params={
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "seed": seed,
            "data_dir": data_dir,
        },
        num_nodes=num_nodes,
        resources_per_node={"gpu": gpus, "memory": memory},
    )
    scored = evaluate(checkpoint=trained.outputs["checkpoint"])
    exported = export(checkpoint=trained.outputs["checkpoint"], formats=formats)
    return Outputs(
        accuracy=scored.outputs["score"],
        checkpoint_uri=trained.outputs["checkpoint_uri"],
        model_uri=exported.outputs["model_uri"],
    )
