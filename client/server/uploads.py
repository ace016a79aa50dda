"""Puts a pipeline on the server, as a version that is named by its content."""

import itertools
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kfp_trainjob.client.compiled_pipeline import CompiledPipeline
from kfp_trainjob.client.server import releases
from kfp_trainjob.client.server.connection import TAKE_PIPELINE, Server, equal, find_or_make
from kfp_trainjob.components.config.site import kfp_release
from kfp_trainjob.contract.util.log import logger

# The server orders versions by their time in whole seconds.
_CLOCK_SECONDS = 1


@dataclass(frozen=True)
class Uploaded:
    pipeline: str
    pipeline_id: str
    version: str
    version_id: str
    created: bool
    url: str


def upload(server: Server, compiled: CompiledPipeline, *, as_latest: bool = False) -> Uploaded:
    """With `as_latest`, content that the server has in an older version is sent again."""
    declared = kfp_release(compiled.site)
    if warning := releases.check(compiled.pipeline, server.release, declared, server.host):
        logger.warning(warning)
    server.release_warning = warning
    api, info = server.client.pipelines, compiled.spec.pipeline_info

    def find(kind: str, method: Callable[..., object], name: str, **scope: object) -> str | None:
        listed = server.each(f"{kind}s", method, filter=equal("name", name), **scope)
        # Before KFP 2.14, a name is called a display name.
        named = (each for each in listed if (each.name or each.display_name) == name)
        return next((getattr(each, f"{kind}_id") for each in named), None)

    # Not with the file, which would make a first version with the pipeline's own name.
    body = {"name": compiled.name, "display_name": compiled.name, "description": info.description}
    body |= {"namespace": server.namespace} if server.namespace else {}
    pipelines = api.pipeline_service_list_pipelines
    pipeline_id, _ = find_or_make(
        lambda: find("pipeline", pipelines, compiled.name, namespace=server.namespace),
        lambda: server.call("add the pipeline", api.pipeline_service_create_pipeline, body),
    )

    versions = api.pipeline_service_list_pipeline_versions

    def find_version(name: str) -> str | None:
        return find("pipeline_version", versions, name, pipeline_id=pipeline_id)

    def send(name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "pipeline.yaml")
            path.write_text(compiled.text, encoding="utf-8")
            sending = server.client.pipeline_uploads.upload_pipeline_version
            server.call(TAKE_PIPELINE, sending, str(path), name=name, pipelineid=pipeline_id)

    def provide(name: str) -> tuple[str, bool]:
        return find_or_make(lambda: find_version(name), lambda: send(name))

    name = compiled.version
    version_id, created = provide(name)
    if as_latest and not created:
        query = {"pipeline_id": pipeline_id, "sort_by": "created_at desc", "page_size": 1}
        (newest,) = server.call("list the versions", versions, **query).pipeline_versions
        name, version_id = newest.name or newest.display_name, newest.pipeline_version_id
        if not re.fullmatch(rf"{compiled.version}(-\d+)?", name):
            names = (f"{compiled.version}-{number}" for number in itertools.count(2))
            name = next(each for each in names if not find_version(each))
            time.sleep(_CLOCK_SECONDS)
            version_id, created = provide(name)
    logger.info(f"Uploaded {name}" if created else f"The server has {name} already.")
    link = server.link(f"pipelines/details/{pipeline_id}/version/{version_id}")
    return Uploaded(compiled.name, pipeline_id, name, version_id, created, link)
