"""A store in an S3 bucket."""

import base64
import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from email.utils import parsedate_to_datetime
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import boto3
from boto3.exceptions import S3UploadFailedError
from botocore import exceptions
from botocore.config import Config

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.store.base import ChangedError, Entry, Store, copy_and_hash
from pipeline.store.folder import explained

T = TypeVar("T")
log = logging.getLogger(__name__)

PATIENCE_S = 90.0  # how long S3 may be away before an operation fails
_SINGLE_PUT_BYTES = 64 << 20
# Only of an object sent in one request does S3 keep the SHA-256, without which it cannot be copied unread.
_DIGESTED_PUT_BYTES = 1 << 30
_PAGE = 1000
_PASSING_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_PASSING_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch"}
_client_lock = threading.Lock()


@cache
def _client(profile: str | None, endpoint: str | None) -> Any:
    # Retries are ours, because boto3's do not cover a body that breaks off.
    config = Config(retries={"total_max_attempts": 1}, connect_timeout=10, max_pool_connections=32)
    session = boto3.Session(profile_name=profile)
    try:
        return session.client("s3", endpoint_url=endpoint, config=config)
    except ValueError:  # its text would show the URL, which may hold a password
        remedy = "Write AWS_ENDPOINT_URL, or the bucket's endpoint, as http://host:port or https://host."
        raise StoreError("The S3 endpoint is not a URL", remedy) from None


class S3Store(Store):
    def __init__(
        self, bucket: str, root: str, profile: str | None = None, endpoint: str | None = None
    ) -> None:
        self.bucket = bucket
        self.root = root.strip("/")
        self._settings = (profile, endpoint)

    def uri(self, path: str = "") -> str:
        return f"s3://{self.bucket}/{self._key(path)}"

    def _key(self, path: str) -> str:
        return "/".join(part for part in (self.root, path.strip("/")) if part)

    def _pages(self, prefix: str, **arguments: Any) -> Iterator[dict]:
        while True:
            page = self._request("list_objects_v2", None, Prefix=prefix, MaxKeys=_PAGE, **arguments)
            yield page
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def folders(self, prefix: str = "") -> list[str]:
        start = f"{self._key(prefix)}/".lstrip("/")
        pages = self._pages(start, Delimiter="/")
        return sorted(
            item["Prefix"][len(start) : -1] for page in pages for item in page.get("CommonPrefixes", ())
        )

    def list(self, prefix: str = "") -> Iterator[Entry]:
        key = self._key(prefix)
        # A name may be a file or a folder. Asking first for the likelier one saves a request.
        looks_like_file = bool(Path(key).suffix)
        if looks_like_file and (entry := self.stat(prefix)):
            yield entry
            return
        found = False
        for page in self._pages(f"{key}/".lstrip("/")):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # not a folder marker
                    found = True
                    path = item["Key"].removeprefix(self.root).lstrip("/")
                    yield Entry(path, item["Size"], item["ETag"], item["LastModified"].timestamp())
        if key and not found and not looks_like_file and (entry := self.stat(prefix)):
            yield entry

    def stat(self, path: str) -> Entry | None:
        try:
            head = self._request("head_object", path)
        except NotFoundError:
            return None
        return Entry(path, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())

    def now(self) -> float:
        answer = next(self._pages(f"{self.root}/".lstrip("/"), Delimiter="/"))
        return parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()

    def sha256(self, path: str) -> str:
        head = self._request("head_object", path, ChecksumMode="ENABLED")
        if "ChecksumSHA256" in head and "-" not in head["ETag"]:  # one sent in parts has a digest of digests
            return base64.b64decode(head["ChecksumSHA256"]).hex()
        return self.download(path, Path(os.devnull))

    def read(self, path: str) -> bytes:
        return self._get(path, lambda body: body.read())[0]

    def download(self, path: str, file: Path, version: str | None = None) -> str:
        condition = {"IfMatch": version} if version else {}
        with explained(file):
            return self._get(path, lambda body: copy_and_hash(body, file), **condition)[0]

    def _get(self, path: str, take: Callable[[BinaryIO], T], **condition: str) -> tuple[T, str]:
        """With its version. One request for the whole file, started over if it breaks, so none can mix."""

        def get(client: Any) -> tuple[T, str]:
            response = client.get_object(Bucket=self.bucket, Key=self._key(path), **condition)
            with closing(response["Body"]) as body:
                return take(body), response["ETag"]

        return self._patiently(path, get)

    def write(self, path: str, data: bytes) -> None:
        self._request("put_object", path, Body=data)

    def upload(self, file: Path, path: str, sha256: str | None = None) -> None:
        def put(client: Any) -> None:
            # AWS_REQUEST_CHECKSUM_CALCULATION=when_required is for servers that refuse checksum headers.
            is_checked = client.meta.config.request_checksum_calculation != "when_required"
            checksum, limit = {"ChecksumAlgorithm": "CRC32"} if is_checked else {}, _SINGLE_PUT_BYTES
            if is_checked and sha256 and file.stat().st_size <= _DIGESTED_PUT_BYTES:
                checksum, limit = {"ChecksumSHA256": _in_base64(sha256)}, _DIGESTED_PUT_BYTES
            if file.stat().st_size > limit:
                client.upload_file(str(file), self.bucket, self._key(path), ExtraArgs=checksum)
                return
            with file.open("rb") as body:
                client.put_object(Bucket=self.bucket, Key=self._key(path), Body=body, **checksum)

        self._patiently(path, put)

    def copy(self, source: str, path: str, sha256: str) -> bool:
        try:
            head = self._request("head_object", source, ChecksumMode="ENABLED")
            if head.get("ChecksumSHA256") != _in_base64(sha256):
                return False
            original = {"Bucket": self.bucket, "Key": self._key(source)}
            self._request("copy_object", path, CopySource=original, CopySourceIfMatch=head["ETag"])
        except StoreError:  # it is gone, or the server does not copy. An upload will say if more is wrong
            return False
        return True

    def update(self, path: str, change: Callable[[bytes | None], bytes | None]) -> None:
        for _ in range(100):
            try:
                content, version = self._get(path, lambda body: body.read())
                changed, condition = change(content), {"IfMatch": version}
            except NotFoundError:
                changed, condition = change(None), {"IfNoneMatch": "*"}
            if changed is None:
                return
            try:
                self._request("put_object", path, Body=changed, **condition)
                return
            except (ChangedError, NotFoundError):
                time.sleep(random.uniform(0, 0.1))
        raise StoreError(f"{self.uri(path)} keeps being changed by another writer", "Run again.")

    def delete(self, paths: Iterable[str]) -> None:
        keys = [{"Key": self._key(path)} for path in paths]
        for start in range(0, len(keys), _PAGE):
            response = self._request("delete_objects", None, Delete={"Objects": keys[start : start + _PAGE]})
            for error in response.get("Errors", ()):
                cause = f"Cannot delete s3://{self.bucket}/{error['Key']}: {error['Code']}"
                raise StoreError(cause, "Grant s3:DeleteObject on the output.")

    def _request(self, operation: str, path: str | None, **arguments: Any) -> Any:
        if path is not None:
            arguments["Key"] = self._key(path)
        return self._patiently(
            path or "", lambda client: getattr(client, operation)(Bucket=self.bucket, **arguments)
        )

    def _patiently(self, path: str, operation: Callable[[Any], T]) -> T:
        """Retry with back-off what may pass next time, and explain everything else at once."""
        give_up_at, delay = None, 0.1
        while True:
            try:
                with _client_lock:
                    client = _client(*self._settings)
                return operation(client)
            except (exceptions.BotoCoreError, exceptions.ClientError, S3UploadFailedError) as raised:
                error = raised.__context__ or raised if isinstance(raised, S3UploadFailedError) else raised
                if not _may_pass(error):
                    raise self._explain(path, error) from None
                if give_up_at is None:
                    give_up_at = time.monotonic() + PATIENCE_S
                    log.warning("%s: %s; trying again for %.0f s", self.uri(path), _brief(error), PATIENCE_S)
                if time.monotonic() > give_up_at:
                    cause = f"{self.uri(path)} could not be reached for {PATIENCE_S:.0f} s ({_brief(error)})"
                    raise StoreError(cause, "Check the endpoint and the network.") from None
            time.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 2, 5)

    def _explain(self, path: str, error: BaseException) -> StoreError:
        uri, (status, code) = self.uri(path), _status_and_code(error)
        if code == "NoSuchBucket":
            return StoreError(f"{uri}: the bucket does not exist", "Create it, or correct its name.")
        if status == 404:
            return NotFoundError(f"{uri} does not exist", "Check the path.")
        if status == 412 or code == "ConditionalRequestConflict":
            return ChangedError(f"{uri} changed while it was being read")
        if status in (401, 403):
            return StoreError(
                f"{uri}: access is denied ({code})", "Check the credentials and the bucket's policy."
            )
        if isinstance(error, exceptions.NoCredentialsError | exceptions.ProfileNotFound):
            remedy = "Provide AWS credentials through the environment, a profile or the node's role."
            return StoreError(f"{uri}: {error}", remedy)
        return StoreError(f"{uri}: {_brief(error)}", "Check the path and the S3 settings.")


def _in_base64(sha256: str) -> str:
    return base64.b64encode(bytes.fromhex(sha256)).decode()


def _status_and_code(error: BaseException) -> tuple[int, str]:
    if not isinstance(error, exceptions.ClientError):
        return 0, ""
    response = error.response
    return response["ResponseMetadata"].get("HTTPStatusCode", 0), response["Error"].get("Code", "")


def _may_pass(error: BaseException) -> bool:
    status, code = _status_and_code(error)
    if isinstance(error, exceptions.SSLError):
        return False
    if status:
        return status in (429, 500, 502, 503, 504) or code in _PASSING_CODES
    return isinstance(error, (*_PASSING_ERRORS, exceptions.FlexibleChecksumError))


def _brief(error: BaseException) -> str:
    # A network error's text holds the endpoint's URL, which may hold a password.
    return type(error).__name__ if isinstance(error, _PASSING_ERRORS) else str(error)
