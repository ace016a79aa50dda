"""Fine-tunes, evaluates and exports a Hugging Face model."""

from typing import NamedTuple

from kfp import dsl

from kfp_trainjob.components import evaluate, export, train

__all__ = ["finetune"]


class Outputs(NamedTuple):
    accuracy: float
    scores: dict  # type: ignore[type-arg]
    checkpoint_uri: str
    model_uri: str


@dsl.pipeline(name="finetune", display_name="Text fine-tuning")  # type: ignore[untyped-decorator]
def finetune(
    model: str = "distilbert/distilbert-base-uncased",
    data: str = "",
    task: str = "classification",
    method: str = "full",
    epochs: int = 3,
    num_nodes: int = 1,
    gpus: int = 0,
    memory: str = "8Gi",
    batch_size: int = 16,
    learning_rate: float = 0.0,
    max_length: int = 512,
    text_column: str = "",
    label_column: str = "",
    seed: int = 0,
    encoding: str = "",
) -> Outputs:
    """Fine-tunes a Hugging Face model on your texts, scores it on held-out ones and exports it.

    Args:
        model: Its name on the hub, or its folder as a path, pvc:// or s3://.
        data: A CSV, TSV, JSON Lines or Parquet file, a folder of them, or hf://OWNER/NAME.
        task: classification, or sft for chats and for prompts with completions.
        method: full, lora or osft.
        epochs: Passes over the training texts.
        num_nodes: Training nodes.
        gpus: GPUs for each node. 0 asks for none.
        memory: Memory for each node, such as 16Gi.
        batch_size: Texts in one step on each process.
        learning_rate: The peak learning rate. 0 chooses for the method.
        max_length: Tokens of a text. The rest is cut off.
        text_column: The column of the texts or prompts, if it has no usual name. A pair is a,b.
        label_column: The column of the labels or completions, likewise.
        seed: Fixes the new weights and the order of the texts.
        encoding: Of the tables, such as cp1252. Empty detects it.
    """
    trained = train(
        recipe="text",
        params={
            "model": model,
            "data": data,
            "task": task,
            "method": method,
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "max_length": max_length,
            "text_column": text_column,
            "label_column": label_column,
            "seed": seed,
            "encoding": encoding,
        },
        num_nodes=num_nodes,
        resources_per_node={"gpu": gpus, "memory": memory},
    )
    checkpoint = trained.outputs["checkpoint"]
    scored = evaluate(checkpoint=checkpoint)
    exported = export(checkpoint=checkpoint)
    return Outputs(
        accuracy=scored.outputs["score"],
        scores=scored.outputs["scores"],
        checkpoint_uri=trained.outputs["checkpoint_uri"],
        model_uri=exported.outputs["model_uri"],
    )
