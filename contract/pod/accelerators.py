"""Which of a pod's resources are accelerators."""

import re
from collections.abc import Mapping

# Those that are counted in whole devices, of which each takes a process.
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
    return "/" in resource and not is_known


def count(resources: Mapping[str, str]) -> int:
    return sum(int(amount) for name, amount in resources.items() if is_whole(name))


def any_among(resources: Mapping[str, str]) -> bool:
    return any(is_whole(name) or is_share(name) for name in resources)
