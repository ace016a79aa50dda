"""Which of a pod's resources are accelerators."""

import json
import re
from collections.abc import Mapping

# These other accelerators are counted in whole devices, and each takes a process.
_OTHERS = re.compile(
    r"habana\.ai/gaudi|gpu\.intel\.com/(i915|xe)|aws\.amazon\.com/neuroncore"
    r"|huawei\.com/Ascend\d+\w?|cambricon\.com/mlu"
)
_NETWORK = re.compile(
    r"rdma/.+|vpc\.amazonaws\.com/.+|networking\.gke\.io.*/.+|mellanox\.com/.+"
    r"|nvidia\.com/hostdev|.+/(rdma|roce|sriov|mlnx|infiniband)([-_.].*)?"
)
# The words by which device plugins name a share of a GPU.
_SHARES = {"gpu", "vgpu", "gpumem", "gpucores"}


def is_device(resource: str) -> bool:
    """Return whether the resource is an extended one, such as a GPU or a network card."""
    return "/" in resource


def is_mig(resource: str) -> bool:
    return resource.startswith("nvidia.com/mig-")


def is_gpu(resource: str) -> bool:
    return resource.partition("/")[2] in ("gpu", "gpu.shared") or is_mig(resource)


def is_whole(resource: str) -> bool:
    """Return whether each unit of the resource is one accelerator."""
    return is_gpu(resource) or bool(_OTHERS.fullmatch(resource))


def is_share(resource: str) -> bool:
    """Return whether the resource is a part of a GPU, such as its memory."""
    words = set(re.split(r"[-_.]", resource.partition("/")[2].lower()))
    return not is_whole(resource) and bool(words & _SHARES)


def is_unknown(resource: str) -> bool:
    """Return whether the resource is a device that may or may not be an accelerator."""
    is_known = is_whole(resource) or is_share(resource) or _NETWORK.fullmatch(resource)
    return is_device(resource) and not is_known


def count(resources: Mapping[str, str]) -> int:
    return sum(int(amount) for name, amount in resources.items() if is_whole(name))


def count_gpus(resources: Mapping[str, str]) -> int:
    return sum(int(amount) for name, amount in resources.items() if is_gpu(name))


def devices(resources: Mapping[str, str]) -> dict[str, str]:
    return {name: amount for name, amount in resources.items() if is_device(name)}


def may_grant_gpu(fields: object) -> bool:
    """Return whether parts of a pod's spec could grant a GPU in any way, such as a DRA claim."""
    return bool(re.search(r"(?i)gpu|nvidia|resourceClaims", json.dumps(fields)))


def any_among(resources: Mapping[str, str]) -> bool:
    return any(is_whole(name) or is_share(name) for name in resources)
