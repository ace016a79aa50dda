"""Reads a bearer token and checks a CA file, for Kubernetes and for a KFP server alike."""

import os
import re
import ssl

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util import decoding

_MAX_TOKEN_BYTES = 64 * 1024


def read_token(path: str, fix: str) -> str:
    """Return the token in a file. `fix` says what to do if the file cannot be read."""
    path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_TOKEN_BYTES + 1)
    except OSError as error:
        message = f"Cannot read the token file {path}: {error.strerror}."
        raise UsageError(message, fix=fix) from error
    return parse_token(decoding.decode(content, path, among=decoding.UNICODE), path)


def parse_token(text: str, source: str) -> str:
    """Check a token now, because the HTTP library would quote a bad header in its error."""
    token = re.sub(r"(?i)^bearer +", "", text.strip())
    if not re.fullmatch(r"[!-~]+", token) or len(token) > _MAX_TOKEN_BYTES:
        raise UsageError(f"{source} does not hold a token.", fix="Put it there alone, on one line.")
    return token


def check_ca(path: str, option: str) -> str:
    """Return the expanded path of a usable CA file. `option` is the setting that names it."""
    path = os.path.expanduser(path)
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        why = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(
            f"Cannot use the CA file {path}: {why}.",
            fix=f"Give the CA's certificate in PEM form as {option}.",
        ) from error
    return path
