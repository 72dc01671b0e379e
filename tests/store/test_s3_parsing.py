"""The shortcuts give what botocore's own parser gives."""

import pytest
from botocore.utils import parse_timestamp

from pipeline.store import open_store
from pipeline.store.s3_parsing import parse_listing, parse_time

S3 = b'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'


@pytest.mark.parametrize(
    "text",
    ["2026-02-03T04:05:06.789Z", "Tue, 03 Feb 2026 04:05:06 GMT", "2026/02/03 04:05:06 GMT", "1770091506"],
)
def test_times(text):
    assert parse_time(text) == parse_timestamp(text)


def test_listings(minio):
    bucket, names = minio.new_bucket(), ["a&<b>/c", "d +%41/é", "e\tf"]
    for name in names:
        minio.client.put_object(Bucket=bucket, Key=name, Body=name.encode())
    expected = [
        (file["Key"], file["Size"], file["ETag"], file["LastModified"].timestamp())
        for file in minio.client.list_objects_v2(Bucket=bucket)["Contents"]
    ]
    store = open_store(f"s3://{bucket}")
    assert list(store.list()) == expected and len(expected) == len(names)
    assert store.folders() == ["a&<b>", "d +%41"]


@pytest.mark.parametrize(
    "body",
    [
        b"<Error><Code>InternalError</Code></Error>",
        b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>",
        S3 + b"<IsTruncated>false</IsTruncated><Conte",
        S3 + b"<IsTruncated>false</IsTruncated><Contents><Key>a</Key></Contents></ListBucketResult>",
    ],
)
def test_an_odd_page_is_left_to_botocore(body):
    response, parsed = {"status_code": 200, "body": body}, {}
    parse_listing(response_dict=response, customized_response_dict=parsed)
    assert response["body"] == body and not parsed
