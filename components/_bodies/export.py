"""Exports a model, once."""

import json

from kfp_trainjob.components import _pointers, _reports
from kfp_trainjob.components._bodies import Step, model
from kfp_trainjob.contract import layout
from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher.request import derive_key
from kfp_trainjob.storage import holds
from kfp_trainjob.storage.checkpoints import Committed, read_manifest
from kfp_trainjob.storage.store import open_store


def run(step: Step) -> tuple[str]:
    output, code = step.inputs["model"], step.inputs["code"]
    asked = json.dumps([step.arguments, code], sort_keys=True)  # For --resume.
    key = derive_key("export", step.inputs["run_id"], f"{output.uri} {asked}")
    uri = str(step.context.storage / layout.EXPORTS / key)
    # A step that is started again must not write over what it has committed.
    if read_manifest(open_store(uri)) is None:
        storage = model.storage(step)
        with model.source(step, "checkpoint") as source, holds.held(storage, uri):
            holds.pin(storage, source, uri)
            options = {**model.options(step, source), "target": uri}
            model.work("export", options, code, step.context)
    say(f"The export is in {uri}")
    _pointers.write(output, "export", uri, model.environment(step))
    exported = Committed.open(uri)
    model.track(step.context, exported.source.uri, tags={"model_uri": uri})
    _reports.write(step.inputs["report"], lambda: _reports.export(exported))
    return (uri,)
