"""The URLs in a list. A row's `uri` is its URL without the signature, so it holds no secret and outlives a new one."""

import re
from urllib.parse import unquote

from ray_caption.sources.uris import is_image_name
from ray_caption.storage.documents import fingerprint

SIGNED_URL = "_url"
"""A column of planned items: the URL as listed, where it differs from the `uri`. It is never stored."""

_PARTS = re.compile(r"(https?)://(?:[^/?#]*@)?([^/?#]*)([^?#]*)\??([^#]*)", re.IGNORECASE)
# S3, CloudFront, Google Cloud Storage and Alibaba's OSS. The first pattern tells that the second applies.
_CLOUD_MARK = re.compile(r"x-(amz|goog|oss)-signature|(aws|oss)accesskeyid|googleaccessid|key-pair-id")
_CLOUD_FIELD = re.compile(rf"x-(amz|goog|oss)-.*|signature|expires|policy|security-token|{_CLOUD_MARK.pattern}")
_AZURE_FIELD = re.compile(r"sig|s(v|s|rt?|pr?|e|t|ip?|dd|es|k(oid|tid|t|e|s|v)|[au]oid|cid)")
_TOKEN = re.compile(r"sig|signature|hmac|jwt|auth|hdnts|api[-_]?key|_*((access|auth)[-_]?)?token_*")
_EXPIRY = re.compile(r"exp|expires|expiry")


def url_uri(url: str) -> str:
    """The URL without its password, signature and fragment."""
    parts = _PARTS.match(url)
    assert parts is not None
    scheme, host, path, query = parts.groups()
    query = "&".join(_unsigned(query.split("&"), names_an_image=is_image_name(path))) if query else ""
    return f"{scheme.lower()}://{host}{path}{'?' if query else ''}{query}"


def host_of(uri: str) -> str:
    return uri.split("/", 3)[2].partition("?")[0]


def _unsigned(fields: list[str], names_an_image: bool) -> list[str]:
    names = [unquote(field.partition("=")[0]).lower().removeprefix("amp;") for field in fields]
    dropped = []
    if any(map(_CLOUD_MARK.fullmatch, names)):
        dropped.append(_CLOUD_FIELD)
    if "sig" in names and "sv" in names:
        dropped.append(_AZURE_FIELD)
    if names_an_image and any(map(_TOKEN.fullmatch, names)):
        dropped += [_TOKEN, _EXPIRY]
    # In a URL such as /download?token=..., the token may be all that tells two photos apart. Its hash does that too.
    return [
        f"{name}=hidden-{fingerprint(field)}" if _TOKEN.fullmatch(name) else field
        for name, field in zip(names, fields, strict=True)
        if not any(pattern.fullmatch(name) for pattern in dropped)
    ]
