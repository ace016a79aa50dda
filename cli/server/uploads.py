"""Puts a pipeline on the server, as a version that is named by its content."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfp_trainjob.cli.package import Package
from kfp_trainjob.cli.server.connection import TAKE_PIPELINE, Server, equal, find_or_make
from kfp_trainjob.contract.log import say


@dataclass(frozen=True)
class Uploaded:
    pipeline: str
    pipeline_id: str
    version: str
    version_id: str
    created: bool
    url: str


def upload(server: Server, package: Package) -> Uploaded:
    api, info = server.client.pipelines, package.spec.pipeline_info

    def find(what: str, method: Any, name: str, **scope: Any) -> Any:
        listed = server.each(what, method, filter=equal("name", name), **scope)
        # Before KFP 2.14, a name is called a display name.
        return next((each for each in listed if (each.name or each.display_name) == name), None)

    def find_pipeline() -> str | None:
        listing, scope = api.pipeline_service_list_pipelines, {"namespace": server.namespace}
        found = find("pipelines", listing, package.name, **scope)
        return str(found.pipeline_id) if found else None

    # Not with the file, which would make a first version with the pipeline's own name.
    body = {"name": package.name, "display_name": package.name, "description": info.description}
    body |= {"namespace": server.namespace} if server.namespace else {}
    pipeline_id, _ = find_or_make(
        find_pipeline,
        lambda: server.call("add the pipeline", api.pipeline_service_create_pipeline, body),
    )

    def find_version() -> str | None:
        listing = api.pipeline_service_list_pipeline_versions
        found = find("pipeline_versions", listing, package.version, pipeline_id=pipeline_id)
        return str(found.pipeline_version_id) if found else None

    def send() -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pipeline.yaml")
            path.write_text(package.text, encoding="utf-8")
            sending = server.client.upload_pipeline_version
            server.call(TAKE_PIPELINE, sending, str(path), package.version, pipeline_id)

    version_id, created = find_or_make(find_version, send)
    say(f"Uploaded {package.version}" if created else f"The server has {package.version} already.")
    link = server.link(f"pipelines/details/{pipeline_id}/version/{version_id}")
    return Uploaded(package.name, pipeline_id, package.version, version_id, created, link)
