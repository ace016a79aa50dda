"""Chooses a sweep's best trial, by the validation scores in their checkpoints."""

import json
from typing import Any

from kfp_trainjob.components import _reports
from kfp_trainjob.components._bodies import Step
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.log import say
from kfp_trainjob.storage.checkpoints import Committed

_NO_SCORE = (
    "It has no validation score. Give a recipe validation_data, or write one number to "
    "score.json in $KFP_TRAINJOB_OUTPUT_DIR."
)


def run(step: Step) -> tuple[str, dict[str, Any], float]:
    trials = [params.decode(text, "results") for text in step.inputs["results"]]
    trials.sort(key=lambda trial: trial["number"])
    higher = True
    for trial in (trial for trial in trials if "uri" in trial):
        details = Committed.open(trial["uri"]).manifest.details
        trial |= {"score": details["score"]} if "score" in details else {"error": _NO_SCORE}
        higher = details.get("higher_is_better", higher)
    higher = step.arguments.get("higher_is_better", higher)
    scored = [trial for trial in trials if "score" in trial]
    best = (max if higher else min)(scored, key=lambda trial: trial["score"], default=None)
    for trial in trials:
        outcome = f"{trial['score']:.6g} in {trial['uri']}" if "score" in trial else trial["error"]
        shown = json.dumps(trial["params"], ensure_ascii=False)
        say(f"Trial {trial['number']} {shown}: {outcome}{' (best)' * (trial is best)}")
    _reports.write(step.inputs["report"], lambda: _reports.sweep(trials, best, higher))
    if best is None:
        raise Error("No trial has a score.", fix="Each one's reason is above.")
    return best["uri"], best["params"], float(best["score"])
