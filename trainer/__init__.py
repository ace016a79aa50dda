"""What a training program imports. Each name but `log_metrics` needs torch, once it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from kfp_trainjob.trainer.tracking.metrics import log_metrics

if TYPE_CHECKING:
    from kfp_trainjob.trainer.checkpointer import Checkpointer
    from kfp_trainjob.trainer.data.resumable_loader import ResumableLoader
    from kfp_trainjob.trainer.models.loading import load_model
    from kfp_trainjob.trainer.recipe import Recipe

# Without the two callbacks, which `import *` would need their libraries for.
__all__ = ["Checkpointer", "Recipe", "ResumableLoader", "load_model", "log_metrics"]

# Loaded on first use: the bootstrap lives in this package and runs before anything is installed.
_MODULES = {
    "Checkpointer": "checkpointer",
    "LightningCallback": "callbacks.lightning",
    "TransformersCallback": "callbacks.transformers",
    "Recipe": "recipe",
    "ResumableLoader": "data.resumable_loader",
    "load_model": "models.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Imported here, since each process of a job imports this package as it starts.
    from kfp_trainjob.trainer.runtime.pip_install import require

    extra = ["safetensors"] if name == "load_model" else []
    require(["torch", "numpy", *extra], f"{__name__}.{name}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
