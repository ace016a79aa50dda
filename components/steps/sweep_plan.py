"""Lists a sweep's trials."""

import json

from kfp_trainjob.components.config import search_space
from kfp_trainjob.components.config.arguments.sweep import SweepPlanArguments, Trial
from kfp_trainjob.components.steps import Step
from kfp_trainjob.contract.util.log import logger


def run(step: Step[SweepPlanArguments]) -> tuple[list[str]]:
    arguments = step.arguments
    space = search_space.check(arguments.space)  # A space that was left out has not been checked.
    points = search_space.draw(space, arguments.trials, arguments.seed)
    needs_direction = len(points) > 1 and arguments.higher_is_better is None
    trials = [Trial(number, point, needs_direction) for number, point in enumerate(points, 1)]
    for trial in trials:
        logger.info(f"Trial {trial.number}: {json.dumps(trial.params, ensure_ascii=False)}")
    return ([trial.encode() for trial in trials],)
