"""Leaves out of a score the examples that have moved there from the training data."""

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.trainer.data.arrays import Array

# The rest would be too few to tell two models apart, and no fair sample.
_MOST_MOVED = 0.9


def keep_mask(has_moved: Array, split: str) -> Array:
    """Return which examples of the "test" or "validation" split stay, and count the others."""
    counted = f"Of {count(len(has_moved), f'{split} example')}, {has_moved.sum():,}"
    if has_moved.mean() > _MOST_MOVED:
        raise UsageError(
            f"{counted} were once training data, so too few are left to score the model.",
            fix="Split the data by each example's content and not by its position, so that new "
            "rows move none. Then train without a warm start, and promote with beat_current=False.",
        )
    if has_moved.any():
        logger.info(f"{counted} have moved there from the training data, and are left out.")
    return ~has_moved
