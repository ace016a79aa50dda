"""The helper pod that commits the output of a job whose own pods did not run our bootstrap."""

from collections.abc import Callable

from kfp_trainjob.contract.failure import Failure
from kfp_trainjob.trainer.node.frameworks.base import Framework
from kfp_trainjob.trainer.node.output import commit_external
from kfp_trainjob.trainer.runtime.topology import Topology


class ExternalCommit(Framework):
    def find_topology(self) -> Topology:
        return Topology(0, 1, "the commit")

    def run(self, run_node: Callable[[], Failure | None]) -> Failure | None:
        commit_external.commit(self.spec, self.code)
        return None
