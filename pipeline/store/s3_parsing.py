"""Shortcuts through botocore's general parser, which would take much of an unchanged run's time."""

from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any
from xml.etree import ElementTree

from botocore.utils import parse_timestamp

_S3 = "{http://s3.amazonaws.com/doc/2006-03-01/}"


def parse_time(text: str) -> datetime:
    """Listings have ISO times, and headers have HTTP's."""
    with suppress(TypeError, ValueError):
        return datetime.fromisoformat(text)
    if isinstance(text, str) and text.endswith(" GMT"):
        with suppress(ValueError):
            return parsedate_to_datetime(text)
    return parse_timestamp(text)


def parse_listing(**event: Any) -> None:
    """A `before-parse` handler that takes what the store uses. It leaves errors and odd pages to botocore."""
    response = event["response_dict"]
    if response["status_code"] != 200:
        return
    with suppress(ElementTree.ParseError, LookupError, ValueError):
        event["customized_response_dict"].update(_page(ElementTree.fromstring(response["body"])))
        response["body"] = b""


def _page(root: ElementTree.Element) -> dict[str, Any]:
    texts = _texts(root)
    return {
        "IsTruncated": texts[f"{_S3}IsTruncated"] == "true",
        # botocore goes on to unquote the names, if `EncodingType` says so.
        **{
            name: texts[_S3 + name]
            for name in ("EncodingType", "NextContinuationToken")
            if _S3 + name in texts
        },
        "CommonPrefixes": [
            {"Prefix": _texts(folder)[f"{_S3}Prefix"]} for folder in root.findall(f"{_S3}CommonPrefixes")
        ],
        "Contents": [
            {
                "Key": file[f"{_S3}Key"],
                "Size": int(file[f"{_S3}Size"]),
                "ETag": file[f"{_S3}ETag"],
                "LastModified": parse_time(file[f"{_S3}LastModified"]),
            }
            for file in map(_texts, root.findall(f"{_S3}Contents"))
        ],
    }


def _texts(element: ElementTree.Element) -> dict[str, str]:
    return {child.tag: child.text or "" for child in element}
