"""How KFP's releases read the settings of a step's pod, from their schemas and their compilers."""

import copy

# A setting, the field in each of its entries if not the whole of it, and the release that added it.
_ADDED = [
    ("secretAsEnv", "optional", (2, 15)),
    ("configMapAsEnv", "optional", (2, 15)),
    ("pvcMount", "subPath", (2, 16)),
    ("securityContext", None, (2, 16)),
]


def number(release):
    return tuple(map(int, release.split(".")))


def pod_settings(documents, release):
    """By executor. Up to 2.5 an unknown field is dropped, and from 2.14 on it fails the run."""
    if not documents:
        return {}
    executors = documents[0]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    executors = copy.deepcopy(executors)
    for settings in executors.values():
        for name, field, since in _ADDED:
            for holder in settings.get(name, []) if field else [settings]:
                is_unknown = number(release) < since and holder.pop(field or name, None) is not None
                if is_unknown and number(release) >= (2, 14):
                    raise ValueError(f'proto: unknown field "{field or name}"')
    return executors
