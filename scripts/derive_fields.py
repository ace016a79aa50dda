"""Derives the table of field names that `jobs check` uses from Kubeflow's CRDs.

A shape is a letter for a plain value, `[item]` for a list, or the number of a record in the table.
"""

import json
from pathlib import Path

import yaml

from testbed import install

TARGET = Path(__file__).resolve().parents[1] / "launcher" / "lint" / "fields.json"
_LETTERS = {"string": "s", "integer": "i", "number": "n", "boolean": "b"}
_UNUSED = ("kueue", "pipelines")


def derive() -> str:
    records: dict[str, int] = {}

    def shape(schema):
        if schema.get("x-kubernetes-int-or-string"):
            return "q"
        if schema.get("type") == "array":
            return [shape(schema["items"])]
        if "enum" in schema:
            record = {"choices": sorted(schema["enum"])}
        elif schema.get("properties") and not schema.get("x-kubernetes-preserve-unknown-fields"):
            fields = schema["properties"]
            record = {"fields": {name: shape(fields[name]) for name in sorted(fields)}}
            needed = [name for name in schema.get("required", []) if "default" not in fields[name]]
            record |= {"required": sorted(needed)} if needed else {}
        elif isinstance(schema.get("additionalProperties"), dict):
            record = {"values": shape(schema["additionalProperties"])}
        else:
            return _LETTERS.get(schema.get("type"), "*")
        return records.setdefault(json.dumps(record, separators=(",", ":")), len(records))

    kinds: dict[str, dict[str, int]] = {}
    for name in sorted(name for name, _ in install.upstream_files() if name.startswith("crds/")):
        if (source := name.split("/")[1]).startswith(_UNUSED):
            continue
        crd = yaml.load((install.upstream_root() / name).read_text(), yaml.CSafeLoader)["spec"]
        (version,) = [each for each in crd["versions"] if each["storage"]]
        spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
        key = f"{crd['group']}/{version['name']} {crd['names']['kind']}"
        kinds.setdefault(key, {})[source.rpartition("-")[2].rpartition(".")[0]] = shape(spec)
    rows = ",\n".join(records)
    return f'{{"kinds": {json.dumps(kinds, indent=1)},\n"records": [\n{rows}\n]}}\n'


if __name__ == "__main__":
    TARGET.write_text(derive())
