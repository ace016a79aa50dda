"""Which environment variables can bear on a model."""

import fnmatch

from kfp_trainjob.contract.secrets.secret_names import looks_secret

# They describe the job's machines and network, and would be wrong in any other pod.
_PLACEMENT = """
    NCCL_* TORCH_NCCL_* GLOO_* UCX_* FI_EFA_* FI_PROVIDER OMPI_* PET_* MASTER_ADDR MASTER_PORT
    LOCAL_RANK *_VISIBLE_DEVICES *_NUM_THREADS
"""
# They configure transport, credentials, logging and caches.
_PLUMBING = """
    AWS_* COMET_* I_MPI_* KFP_TRAINJOB_* MLFLOW_* NEPTUNE_* NVSHMEM_* OTEL_* PIP_* PMIX_* PRTE_*
    RCCL_* TORCHELASTIC_* UCC_* WANDB_* *_PROXY CURL_CA_BUNDLE GOOGLE_APPLICATION_CREDENTIALS
    HF_ENDPOINT HF_HUB_* HF_TOKEN HUGGING_FACE_HUB_TOKEN REQUESTS_CA_BUNDLE SSL_CERT_DIR
    SSL_CERT_FILE TP_SOCKET_IFNAME

    *_LOG_LEVEL *_VERBOSITY CUDA_LAUNCH_BLOCKING GLOG_MINLOGLEVEL GLOG_V LOG_FORMAT LOG_LEVEL
    LOGLEVEL NO_COLOR PYTHONFAULTHANDLER PYTHONUNBUFFERED PYTHONWARNINGS RAY_DEDUP_LOGS
    TORCH_DISTRIBUTED_DEBUG TORCH_LOGS TORCH_SHOW_CPP_STACKTRACES TQDM_DISABLE

    HF_DATASETS_CACHE HF_HOME PYTORCH_*ALLOC_CONF TMPDIR TOKENIZERS_PARALLELISM TORCH_HOME
    TORCHINDUCTOR_CACHE_DIR TRANSFORMERS_CACHE TRITON_CACHE_DIR XDG_CACHE_HOME
"""


def is_placement(name: str) -> bool:
    return _is_among(name, _PLACEMENT)


def is_exempt(name: str) -> bool:
    """Return whether a resume and `retrain` ignore a change in the variable."""
    return _is_among(name, _PLACEMENT + _PLUMBING)


def can_change_a_model(name: str) -> bool:
    """Leave out credentials too: without one a request fails, but no result changes."""
    return not (is_exempt(name) or looks_secret(name))


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(name.upper(), pattern) for pattern in patterns.split())
