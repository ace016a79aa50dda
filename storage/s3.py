"""A store in S3, or on any server that speaks its protocol."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import StorageError
from kfp_trainjob.contract.uris import Location

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_CREDENTIALS_FIX = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on this computer; "
    "for pods, name a Secret as [s3] secret in the site file."
)
_FIXES = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "AccessDenied": "Give these credentials read, write and delete rights on that prefix.",
    "InvalidAccessKeyId": _CREDENTIALS_FIX,
    "SignatureDoesNotMatch": _CREDENTIALS_FIX,
}


class S3Store:
    def __init__(self, location: Location) -> None:
        self._location, self._bucket, self.uri = location, location.host, str(location)
        self._client = _connect()

    def read(self, name: str, limit: int) -> bytes | None:
        with self._explained("read", name), _missing_is_fine():
            reply = self._client.get_object(Bucket=self._bucket, Key=self._key(name))
            with contextlib.closing(reply["Body"]) as body:
                if reply["ContentLength"] > limit:
                    raise StorageError(f"{self.uri}/{name} is over the limit of {limit:,} bytes.")
                return body.read()
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explained("write", name):
            self._client.put_object(Bucket=self._bucket, Key=self._key(name), Body=content)

    def upload(self, name: str, source: Path) -> None:
        with self._explained("write", name):
            self._client.upload_file(str(source), self._bucket, self._key(name))

    def fetch(self, name: str, scratch: Path) -> Path | None:
        path = scratch / name
        with self._explained("read", name), _missing_is_fine():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._client.download_file(self._bucket, self._key(name), str(path))
            return path
        return None

    def delete(self, name: str) -> None:
        with self._explained("delete", name), _missing_is_fine():
            self._client.delete_object(Bucket=self._bucket, Key=self._key(name))

    def clear(self, folder: str) -> None:
        # One key at a time: servers disagree on the checksum that a bulk delete must carry.
        with self._explained("delete", folder):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._key(folder) + "/"):
                for entry in page.get("Contents", []):
                    self._client.delete_object(Bucket=self._bucket, Key=entry["Key"])

    def local_path(self, name: str) -> None:
        return None

    def _key(self, name: str) -> str:
        return (self._location / name).path

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, Boto3Error, ClientError, OSError, UnicodeError) as error:
            fix = f"Check that the S3 server at {self._client.meta.endpoint_url} is the right one."
            fix = next((text for code, text in _FIXES.items() if code in str(error)), fix)
            raise StorageError(
                f"Cannot {verb} {self.uri}/{name}: {str(error).rstrip('.')}.",
                fix=_CREDENTIALS_FIX if isinstance(error, NoCredentialsError) else fix,
            ) from error


@contextlib.contextmanager
def _missing_is_fine() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") not in ("NoSuchKey", "404"):
            raise


def _connect() -> "S3Client":
    access_key = os.environ.get(env.S3_ACCESS_KEY)
    secret = os.environ.get(env.S3_SECRET)
    if secret and not access_key and not os.environ.get("AWS_ACCESS_KEY_ID"):
        raise StorageError(
            f"The Secret {secret!r} is missing from this namespace, or lacks the S3 keys.",
            fix="Give it accesskey and secretkey, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    endpoint = os.environ.get(env.S3_ENDPOINT) or None
    config = Config(
        connect_timeout=5,
        retries={"mode": "standard", "total_max_attempts": 4},
        s3={"addressing_style": "path" if endpoint else "auto"},
    )
    # Servers other than AWS's may refuse the checksums that boto3 sends from 1.36 on.
    # An image may hold an older boto3, which has no such option.
    if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
        config = config.merge(
            Config(
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
        )
    try:
        return boto3.Session().client(
            "s3",
            endpoint_url=endpoint,
            region_name=os.environ.get(env.S3_REGION) or None,
            aws_access_key_id=access_key,
            aws_secret_access_key=os.environ.get(env.S3_SECRET_KEY),
            config=config,
        )
    except (BotoCoreError, ValueError) as error:
        raise StorageError(
            f"Cannot set up the S3 client: {error}.",
            fix="Check the AWS_* variables, and [s3] in the site file.",
        ) from error
