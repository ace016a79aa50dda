"""Teaches a small chat model your answers, and exports it with the adapters merged."""

from typing import NamedTuple

from kfp import dsl

from kfp_trainjob.components import evaluate, export, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Outputs(NamedTuple):
    scores: dict
    model_uri: str


@dsl.pipeline
def own_chats(data: str, method: str = "lora", epochs: int = 3) -> Outputs:
    params = {"model": MODEL, "data": data, "task": "sft", "method": method, "epochs": epochs}
    checkpoint = train(recipe="text", params={**params, "batch_size": 4}).outputs["checkpoint"]
    scores = evaluate(checkpoint=checkpoint).outputs["scores"]
    return Outputs(scores, export(checkpoint=checkpoint).outputs["model_uri"])
