"""Which environment variables can bear on a model."""

import fnmatch

from kfp_trainjob.contract.log import looks_secret

# They describe the job's machines and network, and would be wrong in any other pod.
_PLACEMENT = ["NCCL_*", "TORCH_NCCL_*", "GLOO_*", "UCX_*", "FI_*", "OMPI_*", "PET_*", "MASTER_*"]
_PLACEMENT += ["RANK", "LOCAL_RANK", "WORLD_SIZE", "*_VISIBLE_DEVICES", "*_NUM_THREADS"]
# They say where things are logged, cached or fetched from, and how fast.
_PLUMBING = ["WANDB_*", "MLFLOW_*", "COMET_*", "AWS_*", "PIP_*", "*_PROXY"]
_PLUMBING += ["LOG_LEVEL", "*_LOG_LEVEL", "LOGLEVEL"]
_PLUMBING += ["*_VERBOSITY", "TORCH_LOGS", "TORCH_DISTRIBUTED_DEBUG", "PYTHONUNBUFFERED"]
_PLUMBING += ["HF_HOME", "HF_HUB_*", "TORCH_HOME", "TOKENIZERS_PARALLELISM", "PYTORCH_*ALLOC_CONF"]


def is_placement(name: str) -> bool:
    return _is_among(name, _PLACEMENT)


def can_change_a_model(name: str) -> bool:
    """A missing credential makes a request fail, and changes no result."""
    return not (_is_among(name, _PLACEMENT + _PLUMBING) or looks_secret(name))


def _is_among(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.upper(), pattern) for pattern in patterns)
