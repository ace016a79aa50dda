"""A stored site file is read as its release read it, and its settings still reach the job."""

import json
import os

import pytest
from compatibility.samples import cases
from golden_samples import outputs

from kfp_trainjob.components import Site

pytestmark = pytest.mark.parametrize(("name", "site"), cases("sites"))


def test_each_setting_has_its_recorded_value(sample, site):
    loaded = Site.load(sample.project / site["file"])
    settings = {key: getattr(loaded, key) for key in site["settings"]}
    assert json.loads(json.dumps(settings)) == site["settings"]


def test_the_settings_reach_the_job(sample, site, command):
    del os.environ["KFP_TRAINJOB_STORAGE"]
    options = ["--trainer", "v2.3", "--site", sample.project / site["file"]]
    rendered = command("jobs", "render", sample.project / "site_pipeline.py", *options)
    assert outputs.leaves(rendered) >= set(site["in_job"])
