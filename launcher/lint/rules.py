"""The lint rules for faults that pass a schema, and that any kind of document can have."""

import re
from collections.abc import Iterator, Sequence

from kfp_trainjob.contract import env
from kfp_trainjob.contract.secrets.secret_names import looks_secret
from kfp_trainjob.launcher.finding import Finding, Where
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.lint import commands, containers
from kfp_trainjob.launcher.lint.document import Document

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
_REFERENCE = re.compile(r"(?<!\$)\$\(([A-Z][A-Z0-9_]+)\)")
_FREE_TEXT = {"command", "args", "value", "entrypoint", "annotations", "runtimeEnvYAML"}
_FREE_TEXT |= {"rayStartParams"}
# These fields name another object, so a placeholder in them is certainly an error.
_NAMES = ("name", "namespace", "image", "claimName", "secretName", "serviceAccountName")
# Kubernetes, an operator or this package sets these, so a $(NAME) may refer to them.
_PROVIDED = re.compile(
    r"(PET|JAX|DMLC|OMPI|KUBERNETES|KFP_TRAINJOB|RAY|MASTER)_\w+|RANK|WORLD_SIZE|TF_CONFIG"
    r"|JOB_COMPLETION_INDEX"
)


def _walk(value: object, where: Where = ()) -> Iterator[tuple[Where, object]]:
    yield where, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if where or key != "status":
                yield from _walk(item, (*where, key))


def check_text(document: Document) -> Iterator[Finding]:
    if document.kind == "Secret":
        message = "train(manifest=) takes no Secret, as it would end up in the pipeline's YAML."
        yield document.warning(("kind",), message, "Apply it by itself.")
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
            yield document.warning(where, message, "If it is, put the real value there.")
        else:
            message = f"The placeholder {found[0]} is still there."
            fix, is_certain = "Put the real value in its place.", where[-1] in _NAMES
            yield document.error(where, message, fix, is_certain=is_certain)


def check_spec(document: Document, documents: Sequence[Document]) -> Iterator[Finding]:
    """Check a document that fits its schema. `documents` holds all such documents of its file."""
    name, longest = dig(document.body, "metadata").get("name"), document.rules.max_name_length
    is_placeholder = name and _PLACEHOLDER.search(name)
    pattern = rf"[a-z]([-a-z0-9]{{0,{longest - 2}}}[a-z0-9])?"
    if name and longest and not is_placeholder and not re.fullmatch(pattern, name):
        message = "Its pods could not be named after it, so it would never start."
        fix = f"Use up to {longest} lower-case letters, digits and dashes, with a letter first."
        yield document.error(("metadata", "name"), message, fix, is_auto_fixed=True)
    if document.kind == "Secret" or "spec" not in document.body:
        return
    for where, value in _walk(document.body["spec"], ("spec",)):
        if isinstance(value, dict) and isinstance(value.get("env"), list):
            yield from _check_variables(document, where, value)
        elif isinstance(value, dict) and ("command" in value or "args" in value):
            yield from _check_variables(document, where, {**value, "env": []})
        is_pod = where[-2:] == ("template", "spec") and not document.rules.has_partial_pods
        if is_pod and isinstance(value, dict) and "containers" in value:
            yield from containers.check_pod(document, where, value)
    yield from document.rules.check(document, documents)


def _check_variables(document: Document, where: Where, container: Object) -> Iterator[Finding]:
    variables = [each for each in container["env"] if isinstance(each, dict)]
    defined = {variable.get("name") for variable in variables}
    for index, variable in enumerate(variables):
        if variable.get("value") and looks_secret(str(variable.get("name"))):
            message = f"{variable['name']} looks like a secret, and the job's readers can see it."
            yield document.warning((*where, "env", index), message, "Use secretKeyRef.")
    if not document.rules.has_shell:
        for word, found in commands.unexpanded(container):
            message = f"No shell reads {found[0]}, so the program gets it as it is."
            fix = f"Write $({found[1] or found[2]}), which Kubernetes expands."
            yield document.warning((*where, *word), message, fix)
    is_runtime = document.rules.has_partial_pods and not document.is_job
    if misuse := commands.misuse(container, gets_args=is_runtime):
        yield document.warning((*where, "command"), *misuse)
    parts = {key: container[key] for key in ("command", "args", "env") if key in container}
    for at, text in _walk(parts, where):
        for name in _REFERENCE.findall(text) if isinstance(text, str) else ():
            if name not in defined and not _PROVIDED.fullmatch(name) and "envFrom" not in container:
                message = f"Nothing here defines $({name}), so it stays as it is."
                yield document.warning(at, message, "Add it to env, or write the value.")
