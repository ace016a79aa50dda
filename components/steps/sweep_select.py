"""Chooses a sweep's best trial, by the validation scores in their checkpoints."""

import json
from typing import Any

from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import trial_scores
from kfp_trainjob.components.steps.reports import pages
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.util.log import logger

_NO_SCORE = (
    "It has no validation score. Give a recipe validation_data, or write one number to "
    "score.json in $KFP_TRAINJOB_OUTPUT_DIR."
)


def run(step: Step) -> tuple[str, dict[str, Any], float]:
    trials = [params.decode(text, "results") for text in step.inputs["results"]]
    trials.sort(key=lambda trial: trial["number"])
    scores = []
    for trial in (trial for trial in trials if "uri" in trial):
        score = trial_scores.read(trial)
        trial |= {"score": score.value} if score else {"error": _NO_SCORE}
        scores += [score] if score else []
    higher = step.arguments.get("higher_is_better")
    if higher is None and len(scores) > 1:
        higher = trial_scores.direction(scores)
    elif higher is None:  # A lone score wins in either direction.
        higher = any(score.higher_is_better for score in scores)
    scored = [trial for trial in trials if "score" in trial]
    best = (max if higher else min)(scored, key=lambda trial: trial["score"], default=None)
    for trial in trials:
        outcome = f"{trial['score']:.6g} in {trial['uri']}" if "score" in trial else trial["error"]
        shown = json.dumps(trial["params"], ensure_ascii=False)
        logger.info(f"Trial {trial['number']} {shown}: {outcome}{' (best)' * (trial is best)}")
    pages.write(step.inputs["report"], lambda: pages.sweep(trials, best, higher))
    if best is None:
        raise Error("No trial has a score.", fix="Each one's reason is above.")
    return best["uri"], best["params"], float(best["score"])
