"""Fine-tunes a pretrained ResNet-18 on class folders, and exports it at two sizes."""

from kfp import dsl

from kfp_trainjob.components import evaluate, export, train


@dsl.pipeline
def own_images(data: str, image_size: int = 224) -> float:
    params = {"data": data, "arch": "resnet18.a1_in1k", "image_size": image_size, "epochs": 5}
    checkpoint = train(recipe="images", params=params).outputs["checkpoint"]
    export(checkpoint=checkpoint, formats=["onnx", "onnx-int8"])
    return evaluate(checkpoint=checkpoint).outputs["score"]
