"""Excludes held-out examples that a model was once trained on."""

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.data.arrays import Array

# Beyond this share, the remaining examples are too few and too biased to compare two models.
_MAX_MOVED_SHARE = 0.9


def keep_mask(has_moved: Array, split: str) -> Array:
    """Return a mask of the examples that stay in the split, and log how many are excluded."""
    counted = f"Of {count(len(has_moved), f'{split} example')}, {has_moved.sum():,}"
    if has_moved.mean() > _MAX_MOVED_SHARE:
        raise UsageError(
            f"{counted} were once training data, so too few are left to score the model.",
            fix="Split the data by each example's content and not by its position, so that new "
            "rows move none. Then train without a warm start, and promote with beat_current=False.",
        )
    if has_moved.any():
        logger.info(f"{counted} have moved there from the training data, and are left out.")
    return ~has_moved
