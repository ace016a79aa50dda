"""Chooses a sweep's best trial, by the validation scores in their checkpoints."""

import json
from dataclasses import replace

from kfp_trainjob.components.config.arguments.sweep import SweepSelectArguments, Trial
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import trial_scores
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.params import Object
from kfp_trainjob.contract.util.log import logger

_NO_SCORE = (
    "It has no validation score. Give a recipe validation_data, or write one number to "
    "score.json in $KFP_TRAINJOB_OUTPUT_DIR."
)


def run(step: Step[SweepSelectArguments]) -> tuple[str, Object, float]:
    trials = sorted(map(Trial.decode, step.inputs["outcomes"]), key=lambda trial: trial.number)
    scores = []
    for index, trial in enumerate(trials):
        if score := trial.uri and trial_scores.read(trial):
            scores.append(score)
            trials[index] = replace(trial, score=score.value)
        elif trial.uri:
            trials[index] = replace(trial, error=_NO_SCORE)
    higher = step.arguments.higher_is_better
    if higher is None and len(scores) > 1:
        higher = trial_scores.direction(scores)
    elif higher is None:  # A lone score wins in either direction.
        higher = any(score.higher_is_better for score in scores)
    top = (max if higher else min)(scores, key=lambda score: score.value, default=None)
    best = next((trial for trial in trials if top and trial.number == top.trial), None)
    for trial in trials:
        outcome = trial.error or f"{trial.score:.6g} in {trial.uri}"
        shown = json.dumps(trial.params, ensure_ascii=False)
        logger.info(f"Trial {trial.number} {shown}: {outcome}{' (best)' if trial is best else ''}")
    pages.write(step.inputs["report"], lambda: pages.sweep(trials, best, higher))
    if best is None or top is None:
        raise Error("No trial has a score.", fix="Each trial's reason is above.")
    return best.uri, best.params, float(top.value)
