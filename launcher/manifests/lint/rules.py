"""The faults that a schema lets pass, and that any kind of document can have."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.secrets.secret_names import looks_secret
from kfp_trainjob.launcher.kinds import trainjob_runtimes
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests.lint import (
    commands,
    containers,
    rayjob,
    training_operator,
    trainjob,
)
from kfp_trainjob.launcher.manifests.lint.document import ERROR, WARNING, Document, Remark, Where

_PLACEHOLDER = re.compile(
    r"<[A-Za-z][\w .-]*>|\{\{(?:(?!\{\{).)*?\}\}|\$\{\w+\}|\b(REPLACE|CHANGE)[-_]?(ME|THIS|WITH)\w*"
    r"|\bYOUR[-_][A-Z_-]+|^(TODO|FIXME)$|(?i:\b(replace|change)[-_]?me\b)"
)
# In a command line or a variable, any of them may be meant for the program. A tokenizer's tokens,
# such as <mask> and <start_of_turn>, usually are.
_IN_A_COMMAND = re.compile(
    r"(?:^|(?<=[ =]))<(?=[\w -]*>)([A-Za-z][^\W_]*[- ]|(?i:your|my|path)_)[\w -]+>"
    r"|\b(REPLACE|CHANGE)_?ME\b|\bYOUR_[A-Z_]+"
)
_FREE_TEXT = {"command", "args", "value", "entrypoint", "annotations", "runtimeEnvYAML"}
_FREE_TEXT |= {"rayStartParams"}
# These name another object, which no placeholder can.
_NAMES = ("name", "namespace", "image", "claimName", "secretName", "serviceAccountName")
# What Kubernetes, an operator or we set, and a $(NAME) may therefore refer to.
_PROVIDED = re.compile(
    r"(PET|JAX|DMLC|OMPI|KUBERNETES|KFP_TRAINJOB|RAY|MASTER)_\w+|RANK|WORLD_SIZE|TF_CONFIG"
    r"|JOB_COMPLETION_INDEX"
)
_LONGEST_NAMES = {"TrainJob": 48, "RayJob": 47, "PyTorchJob": 53, "TFJob": 53, "MPIJob": 53}


def _walk(value: Any, where: Where = ()) -> Iterator[tuple[Where, Any]]:
    yield where, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if where or key != "status":
                yield from _walk(item, (*where, key))


def of_text(document: Document) -> Iterator[Remark]:
    if document.kind == "Secret":
        message = "train(manifest=) takes no Secret, as it would end up in the pipeline's YAML."
        yield document.remark(WARNING, ("kind",), message, "Apply it by itself.")
    for where, value in _walk(document.body):
        if not isinstance(value, str) or where[0] in ("data", "stringData", "binaryData"):
            continue
        text = value.replace(env.OUTPUT_DIR_TOKEN, "")
        is_free = bool(_FREE_TEXT & set(where))
        found = (_IN_A_COMMAND if is_free else _PLACEHOLDER).search(text)
        if not found or "\n" in text.strip():
            continue
        if is_free:
            message = f"{found[0]} looks like a placeholder."
            yield document.remark(WARNING, where, message, "If it is, put the real value there.")
        else:
            message = f"The placeholder {found[0]} is still there."
            fix, is_certain = "Put the real value in its place.", where[-1] in _NAMES
            yield document.remark(ERROR, where, message, fix, is_certain=is_certain)


def of_meaning(document: Document, own_runtimes: Mapping[str, Object]) -> Iterator[Remark]:
    name, longest = dig(document.body, "metadata").get("name"), _LONGEST_NAMES.get(document.kind)
    is_placeholder = name and _PLACEHOLDER.search(name)
    if (
        name
        and longest
        and not is_placeholder
        and not re.fullmatch(rf"[a-z]([-a-z0-9]{{0,{longest - 2}}}[a-z0-9])?", name)
    ):
        message = "Its pods could not be named after it, so it would never start."
        fix = f"Use up to {longest} lower-case letters, digits and dashes, with a letter first."
        yield document.remark(ERROR, ("metadata", "name"), message, fix, is_mended=True)
    if document.kind == "Secret" or "spec" not in document.body:
        return
    for where, value in _walk(document.body["spec"], ("spec",)):
        if isinstance(value, dict) and isinstance(value.get("env"), list):
            yield from _of_variables(document, where, value)
        elif isinstance(value, dict) and ("command" in value or "args" in value):
            yield from _of_variables(document, where, {**value, "env": []})
        # A TrainJob's are patches, and a runtime's are completed by the job.
        if (
            where[-2:] == ("template", "spec")
            and "Train" not in document.kind
            and "containers" in value
        ):
            yield from containers.of_pod(document, where, value)
            if document.kind == "JobSet":
                yield from _of_rendezvous(document, where, value)
    yield from training_operator.check(document)
    yield from rayjob.check(document)
    yield from trainjob.check(document, own_runtimes)


def _of_rendezvous(document: Document, where: Where, pod: Object) -> Iterator[Remark]:
    """No operator tells a JobSet's torchrun how many nodes there are, so its own line does."""
    for index, container in enumerate(pod["containers"]):
        asked = commands.torchrun_options(container).get("nnodes", "").rpartition(":")[2]
        nodes = int(asked) if re.fullmatch(r"\d{1,9}", asked) else 1
        if odd := commands.no_endpoint(container, nodes):
            yield document.remark(WARNING, (*where, "containers", index, "command"), *odd)


def _of_variables(document: Document, where: Where, container: Object) -> Iterator[Remark]:
    variables = [each for each in container["env"] if isinstance(each, dict)]
    defined = {variable.get("name") for variable in variables}
    for index, variable in enumerate(variables):
        if variable.get("value") and looks_secret(str(variable.get("name"))):
            message = (
                f"{variable['name']} looks like a secret, and all who see the job can read it."
            )
            yield document.remark(WARNING, (*where, "env", index), message, "Use secretKeyRef.")
    if not document.kind.startswith("Ray"):  # KubeRay gives its containers a shell.
        for word, found in commands.unexpanded(container):
            message = f"No shell reads {found[0]}, so the program gets it as it is."
            fix = f"Write $({found[1] or found[2]}), which Kubernetes expands."
            yield document.remark(WARNING, (*where, *word), message, fix)
    if odd := commands.misuse(container, gets_args=document.kind in trainjob_runtimes.KINDS):
        yield document.remark(WARNING, (*where, "command"), *odd)
    parts = {key: container[key] for key in ("command", "args", "env") if key in container}
    for at, text in _walk(parts, where):
        for name in (
            re.findall(r"(?<!\$)\$\(([A-Z][A-Z0-9_]+)\)", text) if isinstance(text, str) else ()
        ):
            if name not in defined and not _PROVIDED.fullmatch(name) and "envFrom" not in container:
                message = f"Nothing here defines $({name}), so it stays as it is."
                yield document.remark(WARNING, at, message, "Add it to env, or write the value.")
