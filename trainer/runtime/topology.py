"""A node's place in its job."""

from dataclasses import dataclass, replace

from kfp_trainjob.contract.failure import Failure


@dataclass(frozen=True)
class Topology:
    node: int
    nodes: int  # The number of nodes whose files make up the checkpoint.
    title: str = ""  # The node's name in messages, if that is not "node N".
    stores: bool = True  # Whether its output is committed. In a TFJob, only the chief's is.
    is_elastic: bool = False

    def attribute(self, failure: Failure) -> Failure:
        """Return the failure with this node as its origin."""
        return replace(failure, node=self.node, part=self.title)
