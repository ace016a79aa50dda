"""`kfp-trainjob manifests`."""

import argparse
import dataclasses

from kfp_trainjob.client.cli import common
from kfp_trainjob.client.cluster.install_manifests import Installation, build
from kfp_trainjob.launcher.kube import yaml_output


def main(options: argparse.Namespace) -> None:
    given = {each.name: getattr(options, each.name) for each in dataclasses.fields(Installation)}
    objects = build(common.target(options).effective_site(), options.parts, Installation(**given))
    print(yaml_output.as_yaml(objects), end="")
