"""The one rule for secrets: of a URL, only what is known to be harmless is stored.

Each field of a query is kept, dropped or hashed:

- a harmless one, such as `w=640`, is kept;
- a credential is dropped, so that a row's `uri` outlives a new one;
- any other may be a secret, and may also be what names the photo. Its hash hides it and still tells photos apart.

A path names the photo, so it is kept, but for the kinds of secret that are known to lie there.
"""

import os
import re
from urllib.parse import unquote

from ray_caption.sources.uris import is_image_name
from ray_caption.storage.documents import fingerprint

SIGNED_URL = "_url"
"""A column of planned items: the URL as listed, where it differs from the `uri`. It is never stored."""

_PARTS = re.compile(r"(https?)://(?:[^/?#]*@)?([^/?#]*)([^?#]*)\??([^#]*)", re.IGNORECASE)
_HOST_AND_PATH = re.compile(r"//[^/]+[.:][^/]+/|//[^/].*\?.*=")
_HASH = re.compile(r"hidden-[0-9a-f]{16}")

# The signatures of S3, CloudFront, Google, Alibaba and Tencent. The first pattern tells that the second applies.
_CLOUD_MARK = re.compile(r"(x-(amz|goog|oss)|q)-signature|(aws|oss)accesskeyid|googleaccessid|key-pair-id")
_CLOUD_FIELD = re.compile(
    r"x-(amz|goog|oss)-(?!process).*|q-(ak|sign-.*|key-time|.*-list)|(x-cos-)?security-token|signature|expires|policy"
    rf"|{_CLOUD_MARK.pattern}"
)
_AZURE_FIELD = re.compile(r"sig|s(v|s|rt?|pr?|e|t|ip?|dd|es|k(oid|tid|t|e|s|v)|[au]oid|cid)")

_CREDENTIAL = re.compile(
    r"_*(access|auth|private|oauth|bearer|session|security|api)[-_]?(token|key)_*|.*(secret|password|passwd|credential)"
    r"|pwd?|pass(code)?|otp|j?session([-_]?id)?|phpsessid|authorization|subscription-key"
)
_TOKEN = re.compile(rf"{_CREDENTIAL.pattern}|.*(token_*|signature)|(.*[-_])?key|sig|sign|hmac|jwt|auth|hdnts")
"""A credential, or else the name of a photo, as in `/download?token=...`."""
_EXPIRY = re.compile(r"exp|expires|expiry")
_ID = re.compile(r"((image|img|photo|picture|file|asset|media|product|item|object|document|version)[-_]?)?id|[ug]uid")
_HARMLESS_NAME = re.compile(
    rf"{_ID.pattern}|v|ver|version|rev|generation|w|h|width|height|size|resize|fit|crop|rect|quality|format|auto|alt"
    r"|tr|type|name|file(name)?|path|title|q|query|page|lang|locale|sku|variant|colou?r|style|category|utm_[a-z]+"
    r"|url|src|image|img|x-oss-process|response-content-(type|disposition)|ixlib"
)
_HARMLESS_VALUE = re.compile(r"[^%]{0,6}|[\d.,x-]{0,14}")
"""Too short for a key, or a number such as a size or a time."""
_LONGEST_EMPTY_FIELD = 16
_NUMBERED_PATH = re.compile(r"/(?!v[\d.]+(/|$))[^/\d]*\d")

_SESSION_IN_PATH = re.compile(r";jsessionid=[\w.!:-]*", re.IGNORECASE)
_TOKEN_IN_PATH = re.compile(r"(?<=/)(?:bot\d+:[\w-]{30,}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)|(?<=~hmac=)[0-9a-f]{32,}")
"""A Telegram bot's key, a JSON Web Token, or Akamai's signature."""

_PASSWORD = re.compile(r"""(//|\\/\\/)[^\s/?#"'<>|,;:]*:[^\s/?#"'<>|]*@|(?<=://)[^\s/?#"'<>|,;]+@""")
_AMPERSAND = re.compile(r"&amp;|&#0*38;|\\u0026|&")
# In a text, a query ends at a space, a quote or a bar, or at the comma or semicolon before another link.
_NEXT_LINK = r"[,;](?:[a-z]*:?(?:\\?/){2}|[\w/.-]{1,300}\.[a-z]{3,4}(?![^\s?,;|]))"
_QUERY = re.compile(rf"""([?#])((?:(?!{_NEXT_LINK})(?:{_AMPERSAND.pattern}|\\/|\\u003d|[^\s"'<>|#\\]))+)""")
_LONGEST_PATH = 2000
MAY_HOLD_A_SECRET = r"\S[?#]\S|/\S*@|;(?i:jsessionid)=|/bot\d+:|/eyJ|~hmac="
"""A quick test for Arrow. `without_secrets` changes no text that lacks this pattern."""

_LABELLED_SECRET = re.compile(
    r"""((?:key|token|secret|password|signature|credential)["']?\s*[=:]\s*["']?|\b(?:bearer|basic)\s+)"""
    r"""(?!hidden-)[^\s"'&,;]{6,}""",
    re.IGNORECASE,
)
_RANDOM_WORD = re.compile(r"(?<![\w+-])(?!hidden-)(?:sk-[\w-]+|(?=[\w+-]*\d)[\w+-]{20,})")
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD|CONNECTION_STRING")


def url_uri(url: str, hash_tokens: bool = False) -> str:
    """The URL without its secrets and its fragment.

    With `hash_tokens`, a token leaves its hash. That is for URLs which nothing else tells apart.
    """
    parts = _PARTS.match(url)
    assert parts is not None
    scheme, host, path, query = parts.groups()
    path = _without_path_secrets(path)
    fields = _stored_fields(query.split("&"), path, hash_tokens) if query else []
    query = "&".join(field for field in fields if field is not None)
    return f"{scheme.lower()}://{host}{path}{'?' if query else ''}{query}"


def with_scheme(entry: str) -> str:
    """Web pages write `//host/a.jpg` for a URL. Taken for a path, it would be stored with its signature."""
    is_link = entry.startswith("//") and _HOST_AND_PATH.match(entry) and not os.path.exists(entry)
    return f"https:{entry}" if is_link else entry


def host_of(uri: str) -> str:
    return uri.split("/", 3)[2].partition("?")[0]


def without_secrets(text: str) -> str:
    """A text, such as a cell of a list, in which each link has lost its secrets. All else stays as it is."""
    return _QUERY.sub(_cleaned_query, _PASSWORD.sub(lambda found: found[1] or "", _without_path_secrets(text)))


def safe_message(text: str) -> str:
    """The message of someone else's code or server, on one short line. It may quote a key outside any link too."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), "[hidden]")
    text = without_secrets(" ".join(text.split())[:_LONGEST_PATH])
    return _RANDOM_WORD.sub("[hidden]", _LABELLED_SECRET.sub(r"\1[hidden]", text))[:300]


def _without_path_secrets(text: str) -> str:
    return _TOKEN_IN_PATH.sub(lambda found: f"hidden-{fingerprint(found[0])}", _SESSION_IN_PATH.sub("", text))


def _cleaned_query(found: re.Match[str]) -> str:
    mark, query = found[1], found[2].rstrip(".,;:)]}")
    ending = found[2][len(query) :]  # It belongs to the sentence around the link.
    before = found.string[max(0, found.start() - _LONGEST_PATH) : found.start()]
    link = re.split(r"""[\s"'<>|]""", before)[-1].replace("\\/", "/")
    has_values = "=" in query or "\\u003d" in query
    is_link = "/" in link or is_image_name(link)
    if not is_link:  # A link may still follow the sentence's mark without a space.
        words, slashes, rest = found[0].partition("//")
        return words + without_secrets(slashes + rest) if rest else found[0]
    if not (has_values or (mark == "?" and "//" in link)):
        return found[0]
    fields = _AMPERSAND.split(query.replace("\\u003d", "="))
    stored = _stored_fields(fields, "/" + link.rpartition("//")[2].split("/", 1)[-1], hash_tokens=False)
    if stored == fields:
        return found[0]
    ampersand = _AMPERSAND.search(query)
    query = (ampersand[0] if ampersand else "").join(field for field in stored if field is not None)
    return f"{mark if query else ''}{query}{ending}"


def _stored_fields(fields: list[str], path: str, hash_tokens: bool) -> list[str | None]:
    """Each field as it may be stored. None for one that is dropped."""
    names = [unquote(field.partition("=")[0]).lower().removeprefix("amp;") for field in fields]
    values = [unquote(field.partition("=")[2] if _has_name(field) else field) for field in fields]
    dropped = []
    if any(map(_CLOUD_MARK.fullmatch, names)):
        dropped.append(_CLOUD_FIELD)
    if "sig" in names and "sv" in names:
        dropped.append(_AZURE_FIELD)
    names_a_photo = is_image_name(path) or _NUMBERED_PATH.search(path) or any(map(_ID.fullmatch, names))
    tokens = _TOKEN if names_a_photo else _CREDENTIAL
    pairs = zip(names, values, strict=True)
    if not hash_tokens and any(tokens.fullmatch(name) and not _is_harmless(name, value) for name, value in pairs):
        dropped += [tokens, _EXPIRY]

    def stored(field: str, name: str, value: str) -> str | None:
        if any(pattern.fullmatch(name) for pattern in dropped):
            return None
        if _is_harmless(name, value):
            return field
        return f"{name}=hidden-{fingerprint(field)}" if _has_name(field) else f"hidden-{fingerprint(field)}"

    return list(map(stored, fields, names, values))


def _has_name(field: str) -> bool:
    """A long field with only `=` at its end is a value in Base64."""
    return "=" in (field.rstrip("=") if len(field) > _LONGEST_EMPTY_FIELD else field)


def _is_harmless(name: str, value: str) -> bool:
    if _HASH.fullmatch(value):
        return True
    if _TOKEN.fullmatch(name):
        return name == "key" and is_image_name(value) and "?" not in value  # An object's key in a bucket
    is_plain = _HARMLESS_NAME.fullmatch(name) or _HARMLESS_VALUE.fullmatch(value) or is_image_name(value)
    # A resizing service is given the photo's own URL, which may be signed.
    return bool(is_plain) and (value.count("?") + value.count("@") == 0 or _is_plain_link(value))


def _is_plain_link(value: str) -> bool:
    return value.count("?") <= 1 and without_secrets(value) == value
