"""Writes YAML that kubectl and other Go programs read as Python does."""

import re
from collections.abc import Iterable

import yaml

from kfp_trainjob.launcher.kube.objects import Object

# PyYAML leaves these unquoted, and Go may read them as booleans or numbers: y, 1e-4, 0o7, 0X1F, 08.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+._]*[0-9][-+._0-9a-fA-FoOxX]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if _AMBIGUOUS.fullmatch(data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(objects: Iterable[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True)
