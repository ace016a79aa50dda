"""Tells a secret's value from what stands in for one: a reference, a switch or a placeholder."""

import os
import re
from collections.abc import Collection

from kfp_trainjob.contract import env
from kfp_trainjob.contract.secrets import secret_names
from kfp_trainjob.contract.secrets.secret_names import Secrecy

_SWITCHES = re.compile(r"(?i)true|false|yes|no|on|off|none|null|nil|auto|-?\d{1,2}|[\W_]*")
_INTERPOLATION = re.compile(
    r"^[$`]|\$[{(]|\$[A-Z_]{3}|\{\{|^\{|\{[A-Za-z_][\w.]*[}\[(!:]|%\(\w+\)s|^%\w+%?$"
)
# The value that a shell or Hydra takes when the variable is not set.
_FALLBACK = re.compile(r"\$\{(?:\w+:?[-=]|oc\.env:\w+, *)['\"]?([^{}'\"]+)['\"]?\}")
_REFERENCE = re.compile(
    r"(?i)[a-z][\w+]*://|(env|file|vault|arn|secrets?|ssm):|os\.environ|projects/[^/]+/secrets/"
    r"|[@~.]{0,2}[/\\]|[a-z]:[/\\]|![a-z]+( |$)|[\w./-]+\.(txt|json|pem|key|ya?ml|env)$"
)
_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/]{40,}=*")
_BLANK = re.compile(r"^[<\[].*[>\]]$|<[\w -]+>|\.\.\.|…|\*\*\*|[xX]{4}|EXAMPLE(KEY)?$")
_PLACEHOLDERS = secret_names.word_set("""
    changeme dummy empty example fake here insert invalid needed placeholder redacted replace todo
    unset unused your yours xx xxx
""")
# Documentation and tests make their examples of these. As an argument, one is really used.
_EXAMPLES = secret_names.word_set("""
    a abc abcd abcdef bad bar baz change default demo foo guest id me minioadmin mock my new not
    old or pw root s sample sk some str string test testing the this to user username value wrong x
""").union(secret_names.ENDINGS, secret_names.SERVICES, secret_names.OF_A_LOGIN)
_RUN_TOGETHER = re.compile(r"(my|your|test)(api)?(key|token|secret|pass|password)")
_WORD = re.compile(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}|[\d.]+")
_LOWER_CASE_NAME = re.compile(r"[a-z][a-z0-9]{0,15}([-_./][a-z0-9]{1,16})+")
# A shorter value of a variable could be a word that the text has anyway.
_LONG, _SHORT = 16, 8


def is_secret(name: str, value: str, *, in_file: bool = False) -> bool:
    """Return whether a value under this name is a secret itself."""
    secrecy, value = secret_names.secrecy(name), value.strip()
    if secrecy is Secrecy.NONE:
        return False
    if fallback := _FALLBACK.fullmatch(value):
        value = fallback[1]
    if is_placeholder(value, in_file=in_file) or (in_file and _repeats(name, value)):
        return False
    if secrecy is Secrecy.CERTAIN:
        return True
    if not re.fullmatch(r"[\w.+/=~:-]{6,}", value, re.ASCII) or _WORD.fullmatch(value):
        return False
    return secrecy is Secrecy.LIKELY or looks_random(value) or not _LOWER_CASE_NAME.fullmatch(value)


def _repeats(name: str, value: str) -> bool:
    """Return whether a value only repeats its name, as a constant for a header or a field does."""
    own, words = secret_names.words(name), secret_names.words(value)
    is_ending = len(own) > 1 and words[-len(own) :] == own and re.fullmatch("[a-z_-]+", value)
    return bool(is_ending or (set(words) & set(own) and set(words) <= {*own, *_EXAMPLES}))


def is_placeholder(value: str, *, in_file: bool) -> bool:
    if _SWITCHES.fullmatch(value) or _INTERPOLATION.search(value) or _BLANK.search(value):
        return True
    if _REFERENCE.match(value) and not _BASE64.fullmatch(value):
        return True
    if looks_random(value):
        return False
    words = {word.rstrip("0123456789") for word in secret_names.words(value)} - {""}
    is_a_variable = re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value) and secret_names.looks_secret(value)
    if is_a_variable or words & _PLACEHOLDERS:
        return True
    if not in_file:
        return False
    is_example = all(word in _EXAMPLES or _RUN_TOGETHER.fullmatch(word) for word in words)
    return bool(words and is_example) or len(value) < 4 or value in "1234567890" or " " in value


def looks_random(value: str) -> bool:
    """Return whether a value looks generated, like a key and unlike a name."""
    for run in re.findall(r"[A-Za-z0-9]{8,}", value):
        changes = len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", run))
        humps = len(re.findall(r"[a-z][A-Z]", run))
        if changes >= 5 or (len(run) >= 20 and (changes or humps > len(run) / 6)):
            return True
    return re.search(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value) is not None


def of_environment(declared: Collection[str] = ()) -> dict[str, str]:
    """Return this process's secret variables. `declared` are those that `secret_env` names."""
    found = {}
    for name, given in os.environ.items():
        value = given.strip()
        if len(value) < _SHORT or name == env.S3_SECRET:  # That one has a Secret's name.
            continue
        is_mixed = re.search(r"\d", value) and re.search(r"[A-Za-z]", value) and "-" not in value
        is_key = name in declared and looks_random(value)
        is_named = (len(value) >= _LONG or is_mixed) and is_secret(name, value)
        if is_named or (is_key and not is_placeholder(value, in_file=False)):
            found[name] = value
    return found
