"""Connects to an S3 server with the current settings, and retries transient errors."""

import atexit
import http.client
import os
import ssl
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import boto3
import botocore.loaders
import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.contract.util.retry import backoff, retry
from kfp_trainjob.storage import settings

if TYPE_CHECKING:
    from botocore.awsrequest import AWSPreparedRequest
    from mypy_boto3_s3 import S3Client

P = ParamSpec("P")
Result = TypeVar("Result")

_BROKEN = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    http.client.HTTPException,
    ConnectionError,
    TimeoutError,
)
ERRORS = (BotoCoreError, ClientError, OSError, UnicodeError, *_BROKEN)
# Before a server's first answer, silence means a wrong address. Later it means an outage.
RETRY_SECONDS_AT_FIRST, RETRY_SECONDS_LATER = 4.0, 120.0
# This lasts for the whole process, since a step opens its storage again after hours of training.
_ANSWERED: set[str] = set()
_TRANSIENT_CODES = ("RequestTimeout", "ConditionalRequestConflict", "IncompleteBody", "BadDigest")
# It is shared, since reading S3's API model is most of the cost of a client.
_LOADER = botocore.loaders.create_loader()
_CREDENTIALS_FIX = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on this computer; "
    "for pods, name a Secret as [s3] secret in the site file."
)
_PERMISSIONS_FIX = (
    "Give these credentials the list, read, write and delete permissions on that prefix."
)
_FIXES = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "AccessDenied": _PERMISSIONS_FIX,
    "403": _PERMISSIONS_FIX,  # The answer to HEAD has no body, so its status is the code.
    "ExpiredToken": "The session token has expired. Renew it, or give the pods a role.",
    "InvalidAccessKeyId": _CREDENTIALS_FIX,
    "SignatureDoesNotMatch": _CREDENTIALS_FIX,
}
_INSUFFICIENT_STORAGE = 507  # Each server has an error code of its own for it.


class Connection:
    def __init__(self) -> None:
        self._settings = settings.current()
        self.client = _connect(self._settings)
        self.client.meta.events.register("before-send.s3.PutObject", _expect_nothing_if_empty)
        self._server = self.client.meta.endpoint_url

    def with_retries(self, call: Callable[P, Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        """Retry a call. boto3's own retries end within seconds, and do not cover a reply's body."""

        def should_retry(error: Exception, waited: float) -> bool:
            if isinstance(error, ClientError):
                _ANSWERED.add(self._server)
            limit = RETRY_SECONDS_LATER if self._server in _ANSWERED else RETRY_SECONDS_AT_FIRST
            return _is_transient(error) and waited <= limit

        result = retry(lambda: call(*args, **kwargs), ERRORS, should_retry, backoff(0.1, 5))
        _ANSWERED.add(self._server)
        return result

    def fix_for(self, error: Exception) -> str:
        fix = f"Check that the S3 server at {self._server} is up, and that this address is right."
        if isinstance(error, ClientError) and _status_of(error) == _INSUFFICIENT_STORAGE:
            fix = "Free some space there."
        elif isinstance(error, ClientError):
            fix = _FIXES.get(code_of(error), fix)
        elif isinstance(error, exceptions.NoCredentialsError):
            fix = _CREDENTIALS_FIX
        elif _is_untrusted(error):
            fix = "Give its CA as ca.crt in the S3 Secret, or in $AWS_CA_BUNDLE."
        if fix == _CREDENTIALS_FIX and (secret := self._settings.s3_value(env.S3_SECRET)):
            return f"The server refuses the keys in the Secret {secret}. Correct them."
        return fix


def _expect_nothing_if_empty(request: "AWSPreparedRequest", **_: object) -> None:
    """Drop `Expect` from an empty upload. Older botocore misreads that reply and the next one."""
    if request.headers.get("Content-Length") == "0" and "Expect" in request.headers:
        del request.headers["Expect"]


def code_of(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _status_of(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, ClientError):
        status = _status_of(error)
        # An upload's completion can answer 200, and then fail.
        return status in (200, 408, 429, 500, 502, 503, 504) or code_of(error) in _TRANSIENT_CODES
    return isinstance(error, _BROKEN) and not _is_untrusted(error)


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _connect(given: settings.StorageSettings) -> "S3Client":
    setting = given.s3_value
    access_key, secret = setting(env.S3_ACCESS_KEY, "AWS_ACCESS_KEY_ID"), setting(env.S3_SECRET)
    secret_key = setting(env.S3_SECRET_KEY, "AWS_SECRET_ACCESS_KEY")
    if secret and not access_key:
        raise StorageError(
            f"The Secret {secret!r} is missing from this namespace, or lacks the S3 keys.",
            fix="Give it accesskey and secretkey, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    endpoint = setting(
        env.S3_ENDPOINT, "AWS_S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
    )
    if endpoint and "://" not in endpoint:  # Open Data Hub's form takes a bare host.
        endpoint = f"https://{endpoint}"
    config = Config(
        connect_timeout=5,
        max_pool_connections=64,
        retries={"mode": "standard", "total_max_attempts": 1},
        s3={"addressing_style": "path" if endpoint else "auto"},
    )
    # Servers other than AWS's may refuse the checksums that boto3 sends from 1.36 on.
    # AWS needs them for a bucket with Object Lock.
    # An image may hold an older boto3, which has no such option.
    is_aws = not endpoint or "amazonaws.com" in endpoint
    if not is_aws and "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        config = config.merge(
            Config(
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
        )
    try:
        session = botocore.session.get_session()
        session.register_component("data_loader", _LOADER)
        return boto3.Session(botocore_session=session).client(
            "s3",
            endpoint_url=endpoint,
            region_name=setting(env.S3_REGION, env.S3_SECRET_REGION),
            aws_access_key_id=access_key,
            aws_secret_access_key=access_key and secret_key,
            aws_session_token=access_key and setting("AWS_SESSION_TOKEN"),
            verify=_ca_file(setting(env.S3_CA)),
            config=config,
        )
    except (BotoCoreError, ValueError) as error:
        raise StorageError(
            f"Cannot set up the S3 client: {error}.",
            fix="Check the AWS_* variables, and [s3] in the site file.",
        ) from error


def _ca_file(text: str | None) -> str | None:
    """Write the CA from the Secret to a file, which is the form that boto3 takes."""
    if not text:
        return None
    with tempfile.NamedTemporaryFile("w", suffix=".crt", delete=False) as file:
        file.write(text + "\n")
    atexit.register(os.unlink, file.name)
    return file.name
