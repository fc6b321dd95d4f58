"""The S3 store. Credentials, region and endpoint come from boto3's usual chain, such as AWS_ENDPOINT_URL."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import RetriesExceededError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from .errors import BadInput, Conflict, redacted
from .store import MAX_OBJECT_BYTES, Stamp, Store

CONFIG = Config(
    retries={"mode": "standard", "max_attempts": 8}, connect_timeout=10, read_timeout=30, max_pool_connections=16
)
BODY_ATTEMPTS = 4  # boto3 repeats a request, but not a download that breaks off after its headers
MAX_SINGLE_DELETES = 16  # SeaweedFS refuses a batch to a user who may delete under some prefixes only
REFUSALS = ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch")
ADVICE = "; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and that user's rights"
KEYS_PER_DELETE = 1000  # S3's limit


def _timestamp(value: str) -> datetime:
    """Listings have ISO dates, and boto3's own parser spends most of a large listing's time on them."""
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        return parsedate_to_datetime(value)


@cache
def _client(process: int, environment: tuple[tuple[str, str], ...]) -> Any:
    """Stores share a client and its connections, for as long as the process and its AWS variables are the same."""
    session = botocore.session.get_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_timestamp)
    return boto3.session.Session(botocore_session=session).client("s3", config=CONFIG)


class S3Store(Store):
    def __init__(self, address: str) -> None:
        self.bucket, _, prefix = address.partition("://")[2].partition("/")
        self.address = f"s3://{self.bucket}/{prefix.strip('/')}".rstrip("/")
        self._clients: dict[int, Any] = {}
        if not self.bucket:
            raise BadInput(f"{address}: names no bucket")

    def __reduce__(self) -> tuple[type["S3Store"], tuple[str]]:
        """Each process makes its own client, from its own credentials."""
        return S3Store, (self.address,)

    @property
    def _client(self) -> Any:
        """A forked process, such as a data loader's worker, must not talk over its parent's connections."""
        if (process := os.getpid()) not in self._clients:
            self._clients[process] = _client(process, tuple(i for i in os.environ.items() if i[0].startswith("AWS_")))
        return self._clients[process]

    def _key(self, key: str) -> str:
        return self.url(key).removeprefix(f"s3://{self.bucket}/")

    @contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        """Only a missing key is FileNotFoundError: an outage must never pass for a lost sensor file."""
        try:
            yield
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ("NoSuchKey", "404"):
                raise FileNotFoundError(self.url(key)) from error
            if code in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise Conflict(self.url(key)) from error
            raise OSError(f"{self.url(key)}: {redacted(error)}{ADVICE if code in REFUSALS else ''}") from None
        except NoCredentialsError as error:
            raise OSError(f"{self.url(key)}: {error}{ADVICE}") from None
        except (BotoCoreError, RetriesExceededError) as error:
            raise OSError(f"{self.url(key)}: {redacted(error)}") from None

    def _get(self, key: str, max_bytes: int) -> tuple[bytes, str]:
        with self._errors(key):
            for _ in range(BODY_ATTEMPTS):
                response = self._client.get_object(Bucket=self.bucket, Key=self._key(key))
                self._check_size(key, response["ContentLength"], max_bytes)
                with suppress(BotoCoreError):
                    return response["Body"].read(), response["ETag"]
        raise OSError(f"{self.url(key)}: the download broke off {BODY_ATTEMPTS} times")

    def read(self, key: str, max_bytes: int = MAX_OBJECT_BYTES) -> bytes:
        return self._get(key, max_bytes)[0]

    def read_tagged(self, key: str) -> tuple[bytes, str]:
        return self._get(key, MAX_OBJECT_BYTES)

    def local_file(self, key: str, scratch: Path) -> Path:
        copy = scratch / uuid.uuid4().hex
        with self._errors(key):
            self._client.download_file(self.bucket, self._key(key), str(copy))
        return copy

    def write(self, key: str, data: bytes, **condition: str) -> None:
        with self._errors(key):
            self._client.put_object(Bucket=self.bucket, Key=self._key(key), Body=data, **condition)

    def swap(self, key: str, data: bytes, expected_tag: str | None) -> None:
        try:
            self.write(key, data, **({"IfMatch": expected_tag} if expected_tag else {"IfNoneMatch": "*"}))
        except FileNotFoundError as error:
            raise Conflict(self.url(key)) from error

    def stamp(self, key: str) -> Stamp | None:
        try:
            with self._errors(key):
                response = self._client.head_object(Bucket=self.bucket, Key=self._key(key))
        except FileNotFoundError:
            return None
        return Stamp(response["ContentLength"], response["ETag"], response["LastModified"].timestamp())

    def _listing(self, folder: str, **options: str) -> tuple[str, Any]:
        prefix = self._key(f"{folder.rstrip('/')}/" if folder else "")
        paginator = self._client.get_paginator("list_objects_v2")
        return prefix, paginator.paginate(Bucket=self.bucket, Prefix=prefix, **options)

    def children(self, folder: str = "") -> list[str]:
        prefix, pages = self._listing(folder, Delimiter="/")
        with self._errors(folder):
            keys = list(pages.search("[CommonPrefixes[].Prefix, Contents[].Key][]"))
        names = (key.removeprefix(prefix) for key in keys if key)
        return sorted(name for name in names if name and name[0] != ".")

    def walk(self, folder: str = "") -> dict[str, Stamp]:
        root, pages = self._key(""), self._listing(folder)[1]
        with self._errors(folder):
            return {
                item["Key"].removeprefix(root): Stamp(item["Size"], item["ETag"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            }

    def delete(self, keys: Iterable[str]) -> None:
        objects = [{"Key": self._key(key)} for key in keys]
        if len(objects) <= MAX_SINGLE_DELETES:
            for each in objects:
                with self._errors(""):
                    self._client.delete_object(Bucket=self.bucket, **each)
            return
        for start in range(0, len(objects), KEYS_PER_DELETE):
            batch = {"Objects": objects[start : start + KEYS_PER_DELETE], "Quiet": True}
            with self._errors(""):
                refused = self._client.delete_objects(Bucket=self.bucket, Delete=batch).get("Errors")
            if refused:
                raise OSError(f"s3://{self.bucket}/{refused[0]['Key']}: not deleted: {refused[0].get('Code')}")
