"""S3 as an ObjectStore, through boto3.

The messages of its errors are our own, because a server's reply can quote the key that signed the request.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from typing import Any, BinaryIO, TypeVar

import boto3
import botocore.session
from botocore import exceptions as aws
from botocore.config import Config
from botocore.utils import parse_timestamp

from ray_caption.errors import InputError
from ray_caption.storage.filesystem import (
    FileInfo,
    FileTooLargeError,
    MissingBucketError,
    NoCredentialsError,
    OnUnreadable,
    open_ranged,
)

_ATTEMPTS = 8  # With boto3's back-off, a request rides out an outage of about a minute.
_LISTERS = 16
_BROKEN_BODY = (aws.ResponseStreamingError, aws.IncompleteReadError, aws.ReadTimeoutError, aws.FlexibleChecksumError)
_BAD_KEY_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken"}
_PASSING_CODES = {"RequestTimeout", "ExpiredToken", "RequestTimeTooSkewed", "ConditionalRequestConflict"}
Result = TypeVar("Result")


@functools.cache
def client() -> Any:
    # The "standard" mode gives up within seconds, and all threads share one small budget of retries.
    retries = {"mode": "legacy", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", _ATTEMPTS))}
    config = Config(retries=retries, max_pool_connections=256, connect_timeout=10, read_timeout=60)
    session = botocore.session.get_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
    try:
        if session.get_credentials() is None:  # A public bucket needs none.
            config = config.merge(Config(signature_version=botocore.UNSIGNED))
        made = boto3.session.Session(botocore_session=session).client("s3", config=config)
    except (aws.BotoCoreError, ValueError) as error:
        raise InputError(f"The AWS settings cannot be used: {error}.") from None
    if os.environ.get("AWS_REQUEST_PAYER"):
        made.meta.events.register("before-call.s3", _agree_to_pay)
    return made


def _agree_to_pay(params: dict[str, Any], **others: Any) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def _no_credentials(path: str) -> NoCredentialsError:
    client.cache_clear()  # A machine's role may only have been slow to answer, and a client never asks again.
    return NoCredentialsError(f"No AWS credentials for {path}; set AWS_PROFILE or AWS_ACCESS_KEY_ID")


def _parse_time(value: Any) -> datetime:
    """boto3's own parser takes longer over each key's date than over all the rest of a listing."""
    return datetime.fromisoformat(value) if str(value).endswith("Z") else parse_timestamp(value)


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except aws.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code == "NoSuchBucket":
            raise MissingBucketError(f"The bucket {_address(path)['Bucket']} does not exist") from None
        if status == 404:
            raise FileNotFoundError(f"{path} does not exist") from None
        if status == 412:
            raise FileExistsError(f"{path} was changed by someone else") from None
        if status == 429 or status >= 500 or code in _PASSING_CODES:
            raise ConnectionError(f"S3 kept answering {code} for {path}") from None
        if code == "InvalidObjectState":
            raise PermissionError(f"{path} is archived; restore it first") from None
        if code in _BAD_KEY_CODES:
            raise NoCredentialsError(f"S3 refused {path} ({code}); check your AWS credentials") from None
        if status == 403 and client().meta.config.signature_version is botocore.UNSIGNED:
            raise _no_credentials(path) from None
        raise PermissionError(
            f"S3 refused {path} ({code}); check your AWS credentials and permissions. "
            "For a requester-pays bucket, set AWS_REQUEST_PAYER=requester"
        ) from None
    except (aws.NoCredentialsError, aws.PartialCredentialsError, aws.TokenRetrievalError, aws.SSOError):
        raise _no_credentials(path) from None
    except aws.ParamValidationError:
        raise FileNotFoundError(f"{path} is not a valid S3 address") from None
    except aws.BotoCoreError as error:
        raise ConnectionError(f"S3 cannot be reached for {path} ({type(error).__name__})") from None


def _pages(folder: str, **options: Any) -> Iterator[dict[str, Any]]:
    address = _address(folder)
    prefix = address["Key"] + "/" if address["Key"] else ""
    with _translate_errors(folder):
        yield from (
            client().get_paginator("list_objects_v2").paginate(Bucket=address["Bucket"], Prefix=prefix, **options)
        )


def stat(path: str) -> FileInfo | None:
    if not _address(path)["Key"]:
        return None
    try:
        with _translate_errors(path):
            reply = client().head_object(**_address(path))
    except FileNotFoundError:
        return None
    return FileInfo(path, reply["ContentLength"], reply["ETag"].strip('"'))


def is_folder(path: str) -> bool:
    return bool(next(_pages(path, MaxKeys=1)).get("Contents")) or not _address(path)["Key"]


def read(path: str, limit: int | None, **options: str) -> tuple[bytes, FileInfo]:
    # boto3 retries a request, but not a body that breaks off.
    with _translate_errors(path):
        attempt = 0
        while True:
            reply = client().get_object(**_address(path), **options)
            info = FileInfo(path, reply["ContentLength"], reply["ETag"].strip('"'))
            try:
                if limit is not None and info.size > limit:
                    raise FileTooLargeError(info, limit)
                return reply["Body"].read(), info
            except _BROKEN_BODY:
                attempt += 1
                if attempt > 3:
                    raise
                time.sleep(attempt / 2)
            finally:
                reply["Body"].close()


def read_range(path: str, offset: int, size: int, **options: str) -> bytes:
    return read(path, None, Range=f"bytes={offset}-{offset + size - 1}", **options)[0] if size else b""


def open_read(path: str) -> BinaryIO:
    info = stat(path)
    if info is None:
        raise FileNotFoundError(f"{path} does not exist")

    def read_unchanged(offset: int, size: int) -> bytes:
        return _if_match(info.version, functools.partial(read_range, path, offset, size))

    return open_ranged(info.size, read_unchanged)


def _if_match(version: str, request: Callable[..., Result]) -> Result:
    """HTTP puts an ETag in quotes. Some servers, such as Ceph, match it only without them."""
    try:
        return request(IfMatch=f'"{version}"')
    except FileExistsError:
        return request(IfMatch=version)


def publish(path: str, source: BinaryIO) -> None:
    with _translate_errors(path):
        client().upload_fileobj(source, **_address(path))


def write_if_unchanged(path: str, data: bytes, version: str | None) -> str:
    write = functools.partial(_write_on_condition, path, data)
    return _if_match(version, write) if version else write(IfNoneMatch="*")


def _write_on_condition(path: str, data: bytes, **condition: str) -> str:
    def write() -> str:
        return client().put_object(**_address(path), Body=data, **condition)["ETag"].strip('"')

    with _translate_errors(path):
        try:
            return write()
        except aws.ClientError as error:  # Two writes met, and boto3 does not retry that.
            if error.response.get("Error", {}).get("Code") != "ConditionalRequestConflict":
                raise
        time.sleep(0.5)
        return write()


def list_names(folder: str) -> list[str]:
    keys = []
    for page in _pages(folder, Delimiter="/"):
        keys += [entry["Key"] for entry in page.get("Contents", []) if not entry["Key"].endswith("/")]
        keys += [entry["Prefix"].rstrip("/") for entry in page.get("CommonPrefixes", [])]
    return sorted(key.rpartition("/")[2] for key in keys)


def walk(folder: str, on_unreadable: OnUnreadable, depth: int | None) -> Iterator[FileInfo]:
    # A listing is whole or it raises, so on_unreadable is never called.
    for page in _pages(folder):
        yield from _files(folder, page.get("Contents", []), depth)


def walk_side_by_side(folder: str, depth: int | None) -> Iterator[FileInfo]:
    """Subfolders only cut the keys into ranges, so a million small folders cost no more requests than a few large."""
    if _address(folder)["Bucket"].endswith("--x-s3"):  # A directory bucket does not sort its keys.
        yield from walk(folder, lambda *_: None, depth)
        return
    first = next(_pages(folder))
    yield from _files(folder, first.get("Contents", []), depth)
    if not first["IsTruncated"]:
        return
    listed = first["Contents"][-1]["Key"] if first.get("Contents") else ""
    cuts = [prefix for prefix in _subfolders(folder) if prefix > listed]
    cuts = cuts[:: len(cuts) // _LISTERS + 1]
    ranges = [_key_range(folder, after, last) for after, last in zip([listed, *cuts], [*cuts, None], strict=True)]
    with ThreadPoolExecutor(_LISTERS) as pool:
        while ranges:
            pages = list(pool.map(lambda pages: next(pages, None), ranges))
            ranges = [each for each, page in zip(ranges, pages, strict=True) if page is not None]
            for page in pages:
                yield from _files(folder, page or [], depth)


def _subfolders(folder: str) -> list[str]:
    """The key prefixes of up to a thousand, from the first level that has more than one."""
    prefixes = [entry["Prefix"] for entry in next(_pages(folder, Delimiter="/")).get("CommonPrefixes", [])]
    if len(prefixes) == 1 and prefixes[0] != "/":
        return _subfolders(f"s3://{_address(folder)['Bucket']}/{prefixes[0][:-1]}") or prefixes
    return sorted(prefixes)


def _key_range(folder: str, after: str, last: str | None) -> Iterator[list[dict[str, Any]]]:
    for page in _pages(folder, StartAfter=after):
        entries = page.get("Contents", [])
        inside = [entry for entry in entries if last is None or entry["Key"] <= last]
        yield inside
        if len(inside) < len(entries):
            return


def _files(folder: str, entries: list[dict[str, Any]], depth: int | None) -> Iterator[FileInfo]:
    bucket = _address(folder)["Bucket"]
    for entry in entries:
        path = f"s3://{bucket}/{entry['Key']}"
        if not path.endswith("/") and (depth is None or path.count("/") - folder.count("/") <= depth + 1):
            yield FileInfo(path, entry["Size"], entry["ETag"].strip('"'))


def move(path: str, new_path: str) -> None:
    with _translate_errors(new_path):
        client().copy_object(CopySource=_address(path), **_address(new_path))
    delete(path)


def delete(path: str) -> None:
    with _translate_errors(path):
        client().delete_object(**_address(path))


def delete_folder(folder: str) -> None:
    for page in _pages(folder):
        keys = [{"Key": entry["Key"]} for entry in page.get("Contents", [])]
        if keys:
            with _translate_errors(folder):
                reply = client().delete_objects(Bucket=_address(folder)["Bucket"], Delete={"Objects": keys})
            for failure in reply.get("Errors", []):
                raise PermissionError(f"S3 did not delete {failure['Key']} under {folder} ({failure['Code']})")
