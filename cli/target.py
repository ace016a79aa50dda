"""The site and the cluster that a command's options name."""

import argparse
import os
from dataclasses import replace

from kfp_trainjob.components import _request
from kfp_trainjob.components.site import Site, _choose
from kfp_trainjob.contract import env, uris
from kfp_trainjob.launcher.api import Api


def site(options: argparse.Namespace) -> Site:
    chosen = _choose(options.site)
    return replace(chosen, namespace=options.namespace or chosen.namespace)


def api(chosen: Site) -> Api:
    return Api(chosen.namespace, _request.server(chosen))


def as_cluster_run(options: argparse.Namespace) -> None:
    """Sets what `run --cluster` would tell its steps."""
    os.environ[env.BACKEND] = "kubernetes"
    if options.storage is not None:
        os.environ[env.STORAGE] = str(uris.parse(options.storage))
