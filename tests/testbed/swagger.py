"""Holds requests and replies to KFP's published API description."""

import json
import re

import jsonschema

from testbed import install
from testbed.servers import installed

_QUERY_TYPES = {"integer": r"-?\d+", "boolean": "true|false|True|False", "string": "(?s).*"}


class Swagger:
    def __init__(self):
        path = installed(install.upstream_root() / "pipelines/kfp_api_single_file.swagger.json")
        self._document = json.loads(path.read_text())
        for definition in self._document["definitions"].values():
            if definition.get("properties"):
                definition.setdefault("additionalProperties", False)

    def operation(self, method, path):
        """Its description, and the values in its path. A fixed path wins over a pattern."""
        paths = self._document["paths"]
        for template in sorted(paths, key=lambda each: each.count("{")):
            match = re.fullmatch(re.sub(r"\{.*?\}", "([^/:]+)", template), path)
            if match and method.lower() in paths[template]:
                return paths[template][method.lower()], match.groups()
        return None, ()

    def check_request(self, operation, query, body, files):
        declared = {each["name"]: each for each in operation.get("parameters", [])}
        for name, value in query.items():
            assert declared.get(name, {}).get("in") == "query", f"unknown parameter {name}"
            assert re.fullmatch(_QUERY_TYPES[declared[name]["type"]], value), f"bad {name}"
        for name, each in declared.items():
            assert each["in"] != "formData" or name in files, f"no {name}"
            if each["in"] == "body":
                self._validate(_int64_as_text(body), each["schema"])
        if "filter" in query:
            for predicate in json.loads(query["filter"])["predicates"]:
                assert predicate.keys() == {"operation", "key", "stringValue"}

    def check_reply(self, operation, status, body):
        replies = operation["responses"]
        self._validate(_int64_as_text(body), replies.get(str(status), replies["default"])["schema"])

    def _validate(self, value, schema):
        whole = {**schema, "definitions": self._document["definitions"]}
        jsonschema.Draft4Validator(whole).validate(value)


def _int64_as_text(value):
    """Protobuf's JSON takes either form. Parameters may be anything, which Swagger cannot say."""
    if not isinstance(value, dict):
        return value
    return {
        key: str(item)
        if key in ("max_concurrency", "interval_second")
        else {}
        if key == "parameters"
        else _int64_as_text(item)
        for key, item in value.items()
    }
