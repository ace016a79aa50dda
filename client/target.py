"""The site and the namespace that a client or a command was given."""

import copy
import os
from dataclasses import dataclass, replace

from kfp_trainjob.components.config.site import Site, choose_site, to_variable
from kfp_trainjob.components.steps.common import build_request
from kfp_trainjob.components.steps.common.context import KUBERNETES, LOCAL, Context
from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kube.client import Api

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Target:
    site: Site | str | None = None  # A site file's path is absolute.
    namespace: str = ""

    @classmethod
    def of(cls, site: Site | PathName | None, namespace: str | None = None) -> "Target":
        if not isinstance(site, Site | str | os.PathLike | None):
            raise UsageError(f"site is a {type(site).__name__}.", fix="Give a Site or a site file.")
        if not isinstance(site, Site):
            site = os.path.abspath(os.path.expanduser(site)) if site else None
        return cls(site, namespace or "")

    def load_site(self) -> Site:
        """Return a new object with the given site, or else that of $KFP_TRAINJOB_SITE."""
        return copy.copy(choose_site(self.site))

    def effective_site(self) -> Site:
        site = self.load_site()
        return replace(site, namespace=self.namespace or site.namespace)

    def step_variables(self, *, cluster: bool, storage: PathName | None) -> dict[str, str]:
        """Return the variables with which a step's process overrides its compiled-in site."""
        given = {
            env.BACKEND: KUBERNETES if cluster else LOCAL,
            env.SITE: to_variable(self.site) if isinstance(self.site, Site) else self.site,
            env.STORAGE: None if storage is None else str(uris.parse_storage(os.fspath(storage))),
            env.NAMESPACE: self.namespace,
        }
        return {name: value for name, value in given.items() if value}

    def context(self, compiled_site: str, *, cluster: bool, storage: PathName | None) -> Context:
        """Return the context that a step with these variables will have."""
        variables = self.step_variables(cluster=cluster, storage=storage)
        return Context.read(compiled_site, {**os.environ, **variables})


def kubernetes_api(site: Site) -> Api:
    return Api(site.namespace, build_request.server(site))
