"""`kfp-trainjob run`."""

import argparse
import json
import shlex

from kfp_trainjob.client.cli import common
from kfp_trainjob.client.results import Run, RunFailed, as_text
from kfp_trainjob.contract.errors import Error, Interrupted, Stopped, UsageError
from kfp_trainjob.contract.util.log import write_line


def main(options: argparse.Namespace) -> None:
    try:
        with common.stopping_on_signals(), common.only_results_on_stdout():
            run = common.client(options).run(
                options.pipeline,
                common.parameters(options),
                cluster=options.cluster,
                storage=options.storage,
                resume=options.resume,
                pipeline_name=options.pipeline_name,
                experiment=options.experiment,
                service_account=options.service_account,
            )
    except RunFailed as error:
        _show(error.run, options)
        raise
    except (Error, Interrupted) as error:
        if not error.run_id or options.host is not None or isinstance(error, UsageError):
            raise
        words = options.argv if options.resume else [*options.argv, "--resume", error.run_id]
        how = f"To continue it: {shlex.join(['kfp-trainjob', *words])}"
        if isinstance(error, Interrupted):
            raise KeyboardInterrupt(how) from None
        if isinstance(error, Stopped):
            raise Stopped(error.message, fix=how) from None
        write_line(how)
        raise
    _show(run, options)


def _show(run: Run, options: argparse.Namespace) -> None:
    if run.url:
        fields = {"run_id": run.id, "state": run.state, "url": run.url}
        print(json.dumps(fields) if options.json else run.url)
    elif options.json:
        print(json.dumps(run.outputs, sort_keys=True))
    else:
        width = max(map(len, run.outputs), default=0)
        for name, value in sorted(run.outputs.items()):
            print(f"{name:<{width}}  {as_text(value)}")
