"""Red Hat's Training Hub, on the runtime that has it. It needs GPUs."""

from kfp import dsl

from kfp_trainjob.components import train


def tune(model: str, data: str, method: str) -> None:
    import os

    import training_hub

    shared = {
        "model_path": model,
        "data_path": data,
        "ckpt_output_dir": os.environ["KFP_TRAINJOB_OUTPUT_DIR"],
        "data_output_dir": "/dev/shm/data",
        "num_epochs": 1,
        "effective_batch_size": 128,
        "learning_rate": 5e-6,
        "max_seq_len": 2048,
        "max_tokens_per_gpu": 8192,
    }
    # The nodes and their addresses come from Trainer's PET_ variables.
    if method == "osft":
        training_hub.osft(unfreeze_rank_ratio=0.25, **shared)
    else:
        training_hub.sft(**shared)


@dsl.pipeline
def hub_tuning(model: str, data: str, method: str = "osft") -> str:
    trained = train(
        code=tune,
        params={"model": model, "data": data, "method": method},
        runtime="training-hub",
        own_launcher=True,
        resources_per_node={"gpu": 2, "memory": "64Gi"},
    )
    return trained.outputs["checkpoint_uri"]
