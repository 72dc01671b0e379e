"""A boto3 client that outlasts an outage, and its errors in a user's words."""

import threading
import time
from functools import cache, partial
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.store.base import ChangedError
from pipeline.store.outage import PASSING_STATUSES, Outage, causes, tls_refusal

# botocore lets urllib3's own errors through while a body is read, such as a broken TLS record.
ERRORS = (exceptions.BotoCoreError, exceptions.ClientError, HTTPError)
BROKEN_BODY = (
    *(exceptions.ResponseStreamingError, exceptions.ReadTimeoutError, exceptions.IncompleteReadError),
    *(exceptions.FlexibleChecksumError, HTTPError),
)
PASSING_CODES = {
    *("RequestTimeout", "SlowDown", "InternalError", "ServiceUnavailable", "OperationAborted"),
    *("BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch", "KMS.ThrottlingException"),
}
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError)
_NO_CREDENTIALS = (
    *(exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound),
    *(exceptions.CredentialRetrievalError, exceptions.TokenRetrievalError, exceptions.SSOError),
)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_MEANINGS = {
    "NoSuchBucket": (
        "the bucket does not exist",
        "Check its name, and any `buckets` that --zoo should give.",
    ),
    "RequestTimeTooSkewed": ("this machine's clock is too far from the server's", "Set the clock."),
    "InvalidObjectState": ("it is archived", "Restore it to a storage class that can be read."),
    **dict.fromkeys(
        _EXPIRED, ("the credentials have expired", "Renew them. A role or a profile renews itself.")
    ),
    **dict.fromkeys(
        _WRONG_REGION, ("the bucket is in another region", "Set AWS_DEFAULT_REGION, or the profile's region.")
    ),
}
_lock = threading.Lock()


def client_for(profile: str | None, endpoint: str | None, outage: Outage) -> Any:
    with _lock:  # a session is not safe for threads
        return _client(profile, endpoint, outage)


def forget_credentials() -> None:
    """boto3 looks for credentials once, and keeps what it found even if that is nothing."""
    with _lock:
        _session.cache_clear()
        _client.cache_clear()


@cache
def _session(profile: str | None) -> boto3.Session:
    return boto3.Session(profile_name=profile)


@cache
def _client(profile: str | None, endpoint: str | None, outage: Outage) -> Any:
    config = Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=32)
    try:
        client: Any = _session(profile).client("s3", endpoint_url=endpoint, config=config)
    except ValueError:  # its text would show the URL, which may hold a password
        remedy = "Write AWS_ENDPOINT_URL, or the bucket's endpoint, as http://host:port or https://host."
        raise StoreError("The S3 endpoint is not a URL", remedy) from None
    client.meta.events.register_last("needs-retry.s3", partial(_pause_before_retry, outage))
    return client


def _pause_before_retry(
    outage: Outage, response: Any, caught_exception: Exception | None, request_dict: dict, **_: Any
) -> float | None:
    """botocore sends each request again, a part of an upload too, but only for a few seconds.

    This keeps it going through an outage, and stops it at a bad certificate, which it would retry.
    """
    if caught_exception is None:
        status, code = _status_and_code(response[1])
        if status not in PASSING_STATUSES and code not in PASSING_CODES:
            outage.end()
            return None
        fault = f"HTTP {status}" if code in ("", str(status)) else code
    elif _tls_refusal(caught_exception):
        raise caught_exception
    elif isinstance(caught_exception, _NETWORK_ERRORS):
        fault = _brief(caught_exception)
    else:
        return None
    return outage.pause_after(fault, request_dict["context"].setdefault("failing_since", time.monotonic()))


def status_and_code(error: BaseException) -> tuple[int, str]:
    return _status_and_code(error.response) if isinstance(error, exceptions.ClientError) else (0, "")


def _status_and_code(response: Any) -> tuple[int, str]:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, response.get("Error", {}).get("Code") or ""


def wants_new_credentials(error: BaseException) -> bool:
    # The answer to a HEAD has no body, so an expired token is a bare 400 there.
    return isinstance(error, _NO_CREDENTIALS) or status_and_code(error)[1] in (*_EXPIRED, "400")


def explain(uri: str, error: BaseException) -> StoreError:
    status, code = status_and_code(error)
    if code in _MEANINGS:
        cause, remedy = _MEANINGS[code]
    elif status == 404:
        return NotFoundError(f"{uri} does not exist", "Check the path.")
    elif status == 412 or code == "ConditionalRequestConflict":
        return ChangedError(f"{uri} changed while it was being read")
    elif "kms:" in str(error) or code.startswith("KMS."):
        cause = f"its KMS key cannot be used ({code})"
        remedy = "Check that the key is enabled, and grant kms:Decrypt and kms:GenerateDataKey."
    elif status in (401, 403):
        cause = f"access is denied ({code})"
        remedy = "Check the credentials and the policy. Without s3:ListBucket, a missing file is denied too."
    elif code == "400":
        cause, remedy = "the request was refused (400)", "Check the region, and that no token has expired."
    elif refusal := _tls_refusal(error):
        cause = f"the server cannot be used, since {refusal}"
        remedy = "Check the endpoint. For a private authority, set AWS_CA_BUNDLE to its certificate."
    elif isinstance(error, _NO_CREDENTIALS):
        cause = str(error)
        remedy = "Provide AWS credentials through the environment, a profile or the node's role."
    else:
        cause, remedy = _brief(error), "Check the path and the S3 settings."
    return StoreError(f"{uri}: {cause}", remedy)


def _tls_refusal(error: BaseException) -> str | None:
    if not isinstance(error, exceptions.SSLError):
        return None
    for cause in causes(error):
        if isinstance(cause, FileNotFoundError | PermissionError):
            return "the file of trusted certificates cannot be read"
        if isinstance(cause, ValueError) and not isinstance(cause, OSError):  # urllib3's own check
            return "its certificate is for another name"
    return tls_refusal(error)


def _brief(error: BaseException) -> str:
    # A network error's text holds the endpoint's URL, which may hold a password.
    return type(error).__name__ if isinstance(error, (*_NETWORK_ERRORS, HTTPError)) else str(error)
