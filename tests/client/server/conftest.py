import pytest

from helpers import pipeline_file

PIPELINE = """
    from kfp_trainjob.components import Site

    SITE = Site(storage="pvc://models", requirement="kfp-trainjob @ file:///wheel.whl")

    @dsl.pipeline
    def nightly(nodes: int = 1, out: str = "", note: str = "NOTE"):
        train(command=["echo", note, out], num_nodes=nodes, site=SITE)
"""


@pytest.fixture
def edit(tmp_path):
    """Writes pipe.py, in the version that a word names."""

    def edit(word):
        # The length differs too, or Python could take the old bytecode.
        return pipeline_file(tmp_path, PIPELINE.replace("NOTE", word))

    edit("1")
    return edit


@pytest.fixture
def api(kfp_api, edit):
    return kfp_api()
