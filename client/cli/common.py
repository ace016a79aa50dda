"""The site and the cluster that a command's options name."""

import argparse
import os
from dataclasses import replace

from kfp_trainjob.components.config.site import Site, choose_site
from kfp_trainjob.components.steps.common import build_request
from kfp_trainjob.components.steps.common.context import KUBERNETES, LOCAL
from kfp_trainjob.contract import env, uris
from kfp_trainjob.launcher.kube.client import Api


def site(options: argparse.Namespace) -> Site:
    chosen = choose_site(options.site)
    return replace(chosen, namespace=options.namespace or chosen.namespace)


def api(chosen: Site) -> Api:
    return Api(chosen.namespace, build_request.server(chosen))


def tell_steps(options: argparse.Namespace, *, on_cluster: bool) -> None:
    """Sets what overrides the site that was compiled in."""
    os.environ[env.BACKEND] = KUBERNETES if on_cluster else LOCAL
    if options.storage is not None:
        os.environ[env.STORAGE] = str(uris.parse_storage(options.storage))
    if options.namespace:
        os.environ[env.NAMESPACE] = options.namespace
