"""A store in an S3 bucket."""

import base64
import os
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from boto3.exceptions import S3UploadFailedError
from boto3.s3.transfer import TransferConfig

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.store import s3_client
from pipeline.store.base import ChangedError, Entry, Store, copy_and_hash
from pipeline.store.folder import explained
from pipeline.store.outage import Outage, outage_of

T = TypeVar("T")

_SINGLE_PUT_BYTES = 64 << 20
# Only of an object sent in one request does S3 keep the SHA-256, without which it cannot be copied unread.
_DIGESTED_PUT_BYTES = 1 << 30
_SHOWN_BY_BROWSERS = {
    "html": "text/html; charset=utf-8",
    "log": "text/plain; charset=utf-8",
    "json": "application/json",
}
_PAGE = 1000
_ATTEMPTS = 8  # at what fails after S3 has answered 200, which botocore does not retry
# Metadata by which a writer knows its own object, when the answer to its write was lost.
_WRITE_ID = "write-id"


class S3Store(Store):
    def __init__(
        self, bucket: str, root: str, profile: str | None = None, endpoint: str | None = None
    ) -> None:
        self.bucket = bucket
        self.root = root.strip("/")
        self._settings = (profile, endpoint)

    @property
    def gone(self) -> StoreError | None:
        return self._outage.verdict

    @property
    def _outage(self) -> Outage:
        return outage_of(f"s3://{self.bucket}", self._settings[1])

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
        answer = self._request("list_objects_v2", None, Prefix=f"{self.root}/".lstrip("/"), MaxKeys=1)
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

    def _get(self, path: str, take: Callable[[BinaryIO], T], **condition: str) -> tuple[T, dict]:
        """With the response. One request for the whole file, started over if it breaks, so none can mix."""

        def get(client: Any) -> tuple[T, dict]:
            for attempt in range(_ATTEMPTS):
                try:
                    response = client.get_object(Bucket=self.bucket, Key=self._key(path), **condition)
                    with closing(response["Body"]) as body:
                        return take(body), response
                except s3_client.BROKEN_BODY:
                    _back_off(attempt)
            raise StoreError(f"{self.uri(path)} broke off in {_ATTEMPTS} downloads", "Check the network.")

        return self._call(path, get)

    def write(self, path: str, data: bytes) -> None:
        kind = _SHOWN_BY_BROWSERS.get(path.rpartition(".")[2], "application/octet-stream")
        self._request("put_object", path, Body=data, ContentType=kind)

    def upload(self, file: Path, path: str, sha256: str | None = None) -> None:
        def put(client: Any) -> None:
            # AWS_REQUEST_CHECKSUM_CALCULATION=when_required is for servers that refuse checksum headers.
            is_checked = client.meta.config.request_checksum_calculation != "when_required"
            checksum, limit = {"ChecksumAlgorithm": "CRC32"} if is_checked else {}, _SINGLE_PUT_BYTES
            if is_checked and sha256 and file.stat().st_size <= _DIGESTED_PUT_BYTES:
                checksum, limit = {"ChecksumSHA256": _in_base64(sha256)}, _DIGESTED_PUT_BYTES
            if file.stat().st_size > limit:
                self._upload_in_parts(client, file, path, checksum)
                return
            with file.open("rb") as body:
                client.put_object(Bucket=self.bucket, Key=self._key(path), Body=body, **checksum)

        self._call(path, put)

    def _upload_in_parts(self, client: Any, file: Path, path: str, checksum: dict[str, str]) -> None:
        mark = {_WRITE_ID: uuid.uuid4().hex}
        # On some instances boto3 would pick its native client, which has none of this one's retries.
        config = TransferConfig(preferred_transfer_client="classic")
        try:
            client.upload_file(
                str(file), self.bucket, self._key(path), {**checksum, "Metadata": mark}, Config=config
            )
        except S3UploadFailedError as failed:
            error = failed.__context__ or failed
            if s3_client.status_and_code(error)[1] != "NoSuchUpload":
                raise error from None
            if not (self.stat(path) and _has(self._request("head_object", path), mark)):
                raise StoreError(f"The upload of {self.uri(path)} was aborted", "Run again.") from None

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
        mark = {_WRITE_ID: uuid.uuid4().hex}
        for _ in range(100):
            try:
                content, response = self._get(path, lambda body: body.read())
                if _has(response, mark):  # the write was refused only when it was sent again
                    return
                changed, condition = change(content), {"IfMatch": response["ETag"]}
            except NotFoundError:
                changed, condition = change(None), {"IfNoneMatch": "*"}
            if changed is None:
                return
            try:
                self._request("put_object", path, Body=changed, Metadata=mark, **condition)
                return
            except (ChangedError, NotFoundError):
                time.sleep(random.uniform(0, 0.1))
        raise StoreError(f"{self.uri(path)} keeps being changed by another writer", "Run again.")

    def delete(self, paths: Iterable[str]) -> None:
        keys = [self._key(path) for path in paths]
        for start in range(0, len(keys), _PAGE):
            self._delete_page(keys[start : start + _PAGE])

    def _delete_page(self, keys: Sequence[str]) -> None:
        for attempt in range(_ATTEMPTS):
            response = self._request("delete_objects", None, Delete={"Objects": [{"Key": k} for k in keys]})
            left = {e["Key"]: e["Code"] for e in response.get("Errors", ()) if e["Code"] != "NoSuchKey"}
            if not left:
                return
            for key, code in left.items():
                if code not in s3_client.PASSING_CODES:
                    cause = f"Cannot delete s3://{self.bucket}/{key}: {code}"
                    raise StoreError(cause, "Grant s3:DeleteObject on the output.")
            keys = [*left]
            _back_off(attempt)
        raise StoreError(f"Cannot delete s3://{self.bucket}/{keys[0]}: {left[keys[0]]}", "Try again.")

    def _request(self, operation: str, path: str | None, **arguments: Any) -> Any:
        if path is not None:
            arguments["Key"] = self._key(path)
        return self._call(
            path or "", lambda client: getattr(client, operation)(Bucket=self.bucket, **arguments)
        )

    def _call(self, path: str, operation: Callable[[Any], T], *, may_renew: bool = True) -> T:
        self._outage.refuse_if_just_given_up()
        try:
            return operation(s3_client.client_for(*self._settings, self._outage))
        except s3_client.ERRORS as error:
            if not (may_renew and s3_client.wants_new_credentials(error)):
                raise s3_client.explain(self.uri(path), error) from None
        s3_client.forget_credentials()
        return self._call(path, operation, may_renew=False)


def _has(response: dict, mark: dict[str, str]) -> bool:
    return mark.items() <= {name.lower(): value for name, value in response["Metadata"].items()}.items()


def _back_off(attempt: int) -> None:
    time.sleep(0.1 * 2**attempt * random.random())


def _in_base64(sha256: str) -> str:
    return base64.b64encode(bytes.fromhex(sha256)).decode()
