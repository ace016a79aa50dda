"""Which variables the process that loads a model gets."""

from types import SimpleNamespace

import pytest

from kfp_trainjob.components import Site
from kfp_trainjob.components.config.arguments.model import EvaluateArguments
from kfp_trainjob.components.steps import Step
from kfp_trainjob.components.steps.common import model_worker
from kfp_trainjob.components.steps.common.context import Context
from kfp_trainjob.contract import uris
from kfp_trainjob.contract.manifest_details import Details, Provenance
from kfp_trainjob.contract.models.options import EvaluateOptions


@pytest.mark.parametrize(("backend", "of_site"), [("kubernetes", {"MODE": "a"}), ("local", {})])
def test_the_variables_are_those_that_the_job_had(backend, of_site):
    site = Site(env={"MODE": "a", "SALT": "the site's", "NCCL_DEBUG": "INFO", "SIGN": "0"})
    trained = {"SIGN": "-1", "SCALE": "2", "CUDA_VISIBLE_DEVICES": "3", "ITEM_TOKEN": "<i>"}
    arguments = EvaluateArguments(trained_env=[trained], env={"SCALE": "3"})
    step = Step({}, arguments, Context(site, backend, True, uris.parse_storage("s3://models/a")))
    details = Details(
        provenance=Provenance(variables=[*trained, "SALT"])
    )  # SALT came from a Secret.
    stored = SimpleNamespace(
        manifest=SimpleNamespace(details=details), store=SimpleNamespace(uri="u")
    )

    options = model_worker.options(step, stored, EvaluateOptions)
    expected = {**of_site, "SIGN": "-1", "SCALE": "3", "ITEM_TOKEN": "<i>"}
    assert options.to_json() == {"checkpoint": "u", "env": expected}
