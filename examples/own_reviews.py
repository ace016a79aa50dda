"""Teaches DistilBERT the labels of a table of texts, with adapters."""

from kfp import dsl

from kfp_trainjob.components import evaluate, train


@dsl.pipeline
def own_reviews(data: str) -> float:
    params = {"model": "distilbert/distilbert-base-uncased", "data": data, "method": "lora"}
    checkpoint = train(recipe="text", params=params).outputs["checkpoint"]
    return evaluate(checkpoint=checkpoint).outputs["score"]
