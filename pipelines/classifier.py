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
    batch_size: int = 0,
    learning_rate: float = 0.0,
    seed: int = 0,
    data_dir: str = "",
    formats: list = ["onnx"],  # type: ignore[type-arg]  # noqa: B006
    data: str = "",
    arch: str = "",
    pretrained: bool = True,
    image_size: int = 0,
    encoding: str = "",
) -> Outputs:
    """Trains on Fashion-MNIST or your own images, scores the model and exports it.

    Args:
        epochs: Passes over the training images.
        num_nodes: Training nodes.
        gpus: GPUs for each node. 0 asks for none.
        memory: Memory for each node, such as 16Gi.
        batch_size: Images in one step on each process. 0 chooses for the model.
        learning_rate: The peak learning rate. 0 chooses for the model.
        seed: Fixes the initial weights and the order of the images.
        data_dir: A folder or pvc:// path with a named set's files. Empty fetches them.
        formats: Any of onnx, onnx-int8, pt2 and safetensors.
        data: Class folders or their archive, as a path, pvc:// or s3://. Or mnist or cifar-10.
        arch: A torchvision or timm model. Empty is resnet18, or a small CNN for the MNIST sets.
        pretrained: Starts arch from its published weights.
        image_size: The side of the images that arch gets. 0 is its own.
        encoding: Of class folders' names that are not UTF-8, such as gb18030. Empty detects it.
    """
    trained = train(
        recipe="images",
        params={
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "seed": seed,
            "data_dir": data_dir,
            "data": data,
            "arch": arch,
            "pretrained": pretrained,
            "image_size": image_size,
            "encoding": encoding,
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
