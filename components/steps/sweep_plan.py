"""Lists a sweep's trials, each as text, in which KFP leaves the numbers as they are."""

import json
from typing import Any

from kfp_trainjob.components.config import search_space
from kfp_trainjob.components.steps import Step
from kfp_trainjob.contract import params
from kfp_trainjob.contract.util.log import logger


def run(step: Step) -> tuple[list[str]]:
    points = search_space.draw(*(step.arguments[name] for name in ("space", "trials", "seed")))
    trials: list[dict[str, Any]] = [
        {"number": number, "params": point} for number, point in enumerate(points, 1)
    ]
    for trial in trials:
        trial["needs_direction"] = len(trials) > 1 and "higher_is_better" not in step.arguments
        logger.info(f"Trial {trial['number']}: {json.dumps(trial['params'], ensure_ascii=False)}")
    return ([params.encode(trial) for trial in trials],)
