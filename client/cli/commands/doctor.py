"""`kfp-trainjob doctor`."""

import argparse
import json

from kfp_trainjob.client.cli import common
from kfp_trainjob.client.cluster import doctor
from kfp_trainjob.contract.errors import Error
from kfp_trainjob.contract.util.formatting import count
from kfp_trainjob.launcher.finding import Level


@common.stopping_on_signals()
def main(options: argparse.Namespace) -> None:
    findings = []
    for name, finding in doctor.examine(
        common.target(options).effective_site(),
        kind=options.kind,
        runtime=options.runtime,
        num_nodes=options.num_nodes,
        storage=options.storage,
        service_account=options.service_account,
        probe=options.probe,
    ):
        row = {"check": name, "level": finding.level.value, "message": finding.message}
        findings.append(row | {"fix": finding.fix, "evidence": finding.evidence})
        if not options.json:
            print(f"{finding.level.value:<8}{name:<9}{finding}", flush=True)
            if finding.level is Level.ERROR and finding.evidence:
                print(finding.evidence.rstrip())
    if options.json:
        print(json.dumps(findings))
    if errors := [finding for finding in findings if finding["level"] == Level.ERROR.value]:
        raise Error(f"{count(len(errors), 'check')} failed, so a job would not run here.")
