"""The S3 store. Credentials, region and endpoint come from boto3's usual chain, such as AWS_ENDPOINT_URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .errors import BadInput, Conflict
from .store import MAX_OBJECT_BYTES, Stamp, Store

CONFIG = Config(retries={"mode": "standard", "max_attempts": 5}, connect_timeout=10, max_pool_connections=16)


class S3Store(Store):
    def __init__(self, address: str) -> None:
        self.bucket, _, prefix = address.partition("://")[2].partition("/")
        self.address = f"s3://{self.bucket}/{prefix.strip('/')}".rstrip("/")
        if not self.bucket:
            raise BadInput(f"{address}: names no bucket")

    def __reduce__(self) -> tuple[type["S3Store"], tuple[str]]:
        """Each process makes its own client, from its own credentials."""
        return S3Store, (self.address,)

    @cached_property
    def _client(self) -> Any:
        return boto3.session.Session().client("s3", config=CONFIG)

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
            raise OSError(f"{self.url(key)}: {error}") from error
        except BotoCoreError as error:
            raise OSError(f"{self.url(key)}: {error}") from error

    def _get(self, key: str, max_bytes: int) -> tuple[bytes, str]:
        with self._errors(key):
            response = self._client.get_object(Bucket=self.bucket, Key=self._key(key))
            self._check_size(key, response["ContentLength"], max_bytes)
            return response["Body"].read(), response["ETag"]

    def read(self, key: str, max_bytes: int = MAX_OBJECT_BYTES) -> bytes:
        return self._get(key, max_bytes)[0]

    def read_tagged(self, key: str) -> tuple[bytes, str]:
        return self._get(key, MAX_OBJECT_BYTES)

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
        return Stamp(response["ContentLength"], response["ETag"])

    def children(self, folder: str = "") -> list[str]:
        prefix = self._key(f"{folder.rstrip('/')}/" if folder else "")
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix, Delimiter="/")
        with self._errors(folder):
            keys = list(pages.search("[CommonPrefixes[].Prefix, Contents[].Key][]"))
        names = (key.removeprefix(prefix) for key in keys if key)
        return sorted(name for name in names if name and name[0] != ".")
