"""JAX runs one process on each node."""

from kfp_trainjob.trainer.node.frameworks.base import Framework
from kfp_trainjob.trainer.runtime.topology import Topology


class Jax(Framework):
    def find_topology(self) -> Topology:
        return Topology(int(self.operator_variable("JAX_PROCESS_ID")), self.spec.nodes)
