"""`kfp-trainjob run --host`: the whole run on a KFP server."""

import argparse
import datetime
import json

from kfp_trainjob.client import parameters
from kfp_trainjob.client.compiled_pipeline import CompiledPipeline
from kfp_trainjob.client.server import runs, uploads
from kfp_trainjob.client.server.connection import Server
from kfp_trainjob.contract.errors import Error, UsageError
from kfp_trainjob.contract.util.log import logger

_INSTEAD = {
    "cluster": "The job goes to the server's own cluster.",
    "storage": "Set storage in the --site file.",
    "resume": "Use Retry on the run's page, which continues its job.",
}


def main(options: argparse.Namespace) -> None:
    for name, fix in _INSTEAD.items():
        if getattr(options, name):
            raise UsageError(f"--{name} does not go with --host.", fix=fix)
    package = CompiledPipeline.load(options.pipeline, options.site, options.pipeline_name)
    values = parameters.for_server(package.pipeline, options.param)
    server = Server(options, options.namespace or package.site.namespace)
    done = uploads.upload(server, package)
    run = server.call(
        "start the run",
        server.client.run_pipeline,
        experiment_id=server.experiment(options.experiment or package.name),
        job_name=f"{package.name} {datetime.datetime.now():%Y-%m-%d %H:%M:%S}",
        params=values,
        pipeline_id=done.pipeline_id,
        version_id=done.version_id,
        service_account=options.service_account,
    )
    url = server.link(f"runs/details/{run.run_id}")
    logger.info(f"Run {url}")
    goes_on = f"The run goes on, and can be terminated on its page: {url}"
    try:
        run = runs.follow(server, run.run_id, package.steps)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(goes_on) from None
    except Error as error:
        raise Error(error.message, fix=f"{error.fix} {goes_on}".strip()) from error
    print(
        json.dumps({"run_id": run.run_id, "state": run.state, "url": url}) if options.json else url
    )
    if run.state == "CANCELED":
        raise Error("The run was terminated.")
    if run.state == "FAILED":
        states = runs.steps(run, package.steps)
        failed = [name for name, state in states.items() if state == "FAILED"]
        raise Error(
            f"The run failed in {', '.join(failed)}." if failed else "The run failed.",
            fix=f"The step's log ends with the reason: {url}",
            evidence=run.error.message if run.error and run.error.message else "",
        )
