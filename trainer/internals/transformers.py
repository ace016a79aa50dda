"""The private API of Transformers that saves a whole checkpoint at once.

The public `control.should_save` saves only after the callbacks have returned.
"""

import inspect

from transformers import Trainer, __version__

from kfp_trainjob.trainer.internals import check_version

TESTED = "5.27"


def check(trainer: Trainer) -> None:
    try:
        inspect.signature(trainer._save_checkpoint).bind(trainer.model_wrapped, None)
    except (AttributeError, TypeError):
        has_api = False
    else:
        has_api = True
    check_version("Transformers", __version__, TESTED, has_api=has_api)


def save_checkpoint(trainer: Trainer) -> None:
    """Write the model, the optimiser and the trainer's state under `args.output_dir`."""
    trainer._save_checkpoint(trainer.model_wrapped, None)
