"""Splits examples by their content, so that no seed, file name or new example moves one."""

from collections.abc import Sequence

import numpy

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.data.summary import Summary, first_few

TRAIN, VALIDATION, TEST = range(3)
LEFT_OUT = -1
PURPOSES = ("training", "validation", "testing")
SHARE = 0.1


def without_unlabelled(
    given: Array, labels: Array, classes: Sequence[str], noun: str, summary: Summary
) -> Array:
    """Leave out a test split whose labels are hidden, and refuse a split with foreign classes."""
    split_ids, trained = given.copy(), numpy.unique(labels[given == TRAIN])
    if not len(trained):
        raise UsageError(
            "The data holds no examples for training.",
            fix="Put some in a file or a folder named train.",
            evidence="\n".join(summary.lines()),
        )
    for split in (VALIDATION, TEST):
        own = numpy.unique(labels[given == split])
        if not len(own) or numpy.isin(own, trained).any():
            continue
        own_names = first_few([classes[label] for label in own])
        trained_names = first_few([classes[label] for label in trained])
        if split != TEST or len(own) > 1:
            raise UsageError(
                f"The data for {PURPOSES[split]} shares no class with the data for training: it "
                f"has {own_names}, and training has {trained_names}.",
                fix="Name the classes in the same way in each split.",
            )
        reason = f"the test split is unlabelled: its only label, {own_names}, is not in training"
        summary.leave_out(noun, reason, number=int((given == TEST).sum()))
        split_ids[given == TEST] = LEFT_OUT
    return split_ids


def without_copies(given: Array, keys: Array, noun: str, summary: Summary) -> Array:
    """Keep each duplicate in one split: training first, then testing, then validation."""
    split_ids = given.copy()
    for split, other in ((TEST, TRAIN), (VALIDATION, TRAIN), (VALIDATION, TEST)):
        own = split_ids == split
        copies = own & numpy.isin(keys, keys[split_ids == other])
        if other == TRAIN and own.any() and copies.sum() == own.sum():
            raise UsageError(
                f"All {count(int(own.sum()), noun)} for {PURPOSES[split]} are exact copies of "
                "training examples, so they cannot score a model.",
                fix="Remove them from the training data, or give the data with no splits.",
                evidence="\n".join(summary.notes),
            )
        reason = f"given for {PURPOSES[split]}, and also for {PURPOSES[other]}"
        summary.leave_out(noun, reason, number=int(copies.sum()))
        split_ids[copies] = LEFT_OUT
    return split_ids


def by_content(given: Array, labels: Array, keys: Array) -> Array:
    """Return each example's split. Duplicates stay together, even where their labels differ."""
    rows = numpy.flatnonzero(given == TRAIN)
    # An example with several labels is drawn within its smallest class, which needs it most.
    rows = rows[numpy.argsort(numpy.bincount(labels[rows])[labels[rows]], kind="stable")]
    _, first, copy_of = numpy.unique(keys[rows], return_index=True, return_inverse=True)
    drawn_as = labels.copy()
    drawn_as[rows] = labels[rows[first]][copy_of]
    return divide(given, drawn_as, keys.astype(numpy.uint64) / 2.0**64)


def divide(given: Array, labels: Array, draws: Array) -> Array:
    """Move a tenth of each class to each split that the user did not give. `draws` are in 0..1."""
    split_ids = given.copy()
    if not (split_ids == TEST).any():
        split_ids[split_ids == VALIDATION] = TEST  # Report the score on the user's own split.
    order = numpy.argsort(labels, kind="stable")
    classes = numpy.split(order, numpy.flatnonzero(numpy.diff(labels[order])) + 1)
    for split, own in ((TEST, draws), (VALIDATION, 1 - draws)):
        for members in () if (split_ids == split).any() else classes:
            rows = members[split_ids[members] == TRAIN]
            ordered = numpy.unique(own[rows])
            if len(ordered) > 1:
                # A small class gives at least one example and at most a fifth, whatever it drew.
                held = max(min(int((ordered < SHARE).sum()), len(ordered) // 5), 1)
                split_ids[rows[own[rows] < ordered[held]]] = split
    return split_ids
