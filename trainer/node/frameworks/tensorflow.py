"""TensorFlow's roles come from `TF_CONFIG`, and only the chief's files are committed."""

import json
import os

from kfp_trainjob.trainer.node.frameworks.base import Framework
from kfp_trainjob.trainer.runtime.topology import Topology

_CHIEFS = ("chief", "master")


class TensorFlow(Framework):
    def find_topology(self) -> Topology:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        task = config.get("task", {"type": "worker", "index": 0})
        role, index = task["type"], task["index"]
        leader = next((name for name in _CHIEFS if name in config.get("cluster", {})), "worker")
        title = role if role in _CHIEFS else f"{role} {index}"
        return Topology(0, 1, title, stores=(role, index) == (leader, 0))
