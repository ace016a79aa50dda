"""Resource requests, as people write them and as Kubernetes wants them."""

import re

from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.validators import LATER
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util import quantities

GPU = "nvidia.com/gpu"
_PLAIN = ("cpu", "memory", "gpu", "ephemeral-storage")


@validators.when_known
def check(value: object, name: str) -> dict[str, str]:
    """Return the quantities by their Kubernetes names, without those that are zero or empty."""
    checked: dict[str, str] = {}
    for key, given in validators.table(value, name).items():
        resource, where = GPU if key == "gpu" else key, f"{name}[{key!r}]"
        extended = "/" in resource and validators.QUALIFIED_NAME.fullmatch(resource)
        if not (extended or key in _PLAIN or key.startswith("hugepages-")):
            fix = f"{choices(key, _PLAIN)} Others need their domain, as in amd.com/gpu."
            raise UsageError(f"{name} has no resource {key!r}.", fix=fix)
        if resource in checked:
            raise UsageError(f"{name} asks for {resource} twice.", fix='Keep "gpu" alone.')
        if given is LATER:
            checked[resource] = LATER
        elif given not in (None, "", 0, "0"):
            checked[resource] = _count(given, where) if extended else quantity(key, given, where)
    return checked


def _count(given: object, where: str) -> str:
    number = int(given) if isinstance(given, str) and given.strip().isdecimal() else given
    return str(validators.whole(number, where, 0))


def quantity(resource: str, given: object, where: str) -> str:
    text = str(given).strip()
    if resource == "cpu":
        if not re.fullmatch(r"\d+\.?\d*|\.\d+|\d+m", text):
            raise validators.wrong(where, given, 'Give cores, such as 4 or "500m".')
        return text
    if (amount := quantities.read(text)) is None:
        near = re.fullmatch(r"(?i)(\d+\.?\d*)\s*([kmgtp])i?b?", text)
        example = f"{near[1]}{near[2].upper()}i" if near else "16Gi"
        raise validators.wrong(where, given, f'Kubernetes has no such unit: write "{example}".')
    if amount < 2**20:
        number = re.sub(r"[a-zA-Z]+$", "", text)
        fix = f'That is under 1 MiB: write "{number}Mi" or "{number}Gi".'
        raise validators.wrong(where, given, fix)
    return text
