"""What is stored of URLs, of the cells that hold links, and of others' messages."""

import json
import re

import pytest

from ray_caption.sources.urls import MAY_HOLD_A_SECRET, safe_message, url_uri, without_secrets

SIGNED = "X-Amz-Date=20260101T000000Z&X-Amz-Signature=planted"


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("a.jpg?key=planted&w=640", "a.jpg?w=640"),
        ("raw/a?private_token=planted", "raw/a"),
        ("files/1/content?access_token=planted", "files/1/content"),
        ("files/1/content?token=planted&expires=5", "files/1/content"),
        ("a.jpg;jsessionid=planted.node1?w=640&otp=123456", "a.jpg?w=640"),
        ("get?id=7&sig=planted", "get?id=7"),
        ("a?q-sign-algorithm=sha1&q-ak=planted&q-key-time=1;2&q-header-list=&q-signature=planted", "a"),
        ("a.jpg?x-oss-process=image/crop,w_9&OSSAccessKeyId=x&Signature=x", "a.jpg?x-oss-process=image/crop,w_9"),
        ("get?key=photos/a.jpg", "get?key=photos/a.jpg"),
        ("fit?url=https%3A%2F%2Fh.invalid%2Fa.jpg%3Fv%3D2", "fit?url=https%3A%2F%2Fh.invalid%2Fa.jpg%3Fv%3D2"),
    ],
)
def test_credentials_are_dropped_and_harmless_fields_kept(listed, stored):
    assert url_uri(f"https://host.invalid/{listed}") == f"https://host.invalid/{stored}"


@pytest.mark.parametrize(
    "listed",
    [
        "a.jpg?oh={}",
        "a.jpg?{}",
        "a.jpg?bG9uZ2Vy{}==",
        "v1/get?token={}",
        "file/bot123:{}_abcdefghijklmnopqrstuvwxyz/photos/a.jpg",
        "blobs/eyJhbGciOiJIUzI1NiJ9.eyJpZCI6MX0.{}/a.jpg",
        "fit?url=https%3A%2F%2Fh.invalid%2Fa.jpg%3Fsig%3D{}",
    ],
)
def test_any_other_field_is_hidden_and_still_tells_photos_apart(listed):
    first, second = (url_uri("https://host.invalid/" + listed.format(f"planted{number}")) for number in (1, 2))
    assert first != second and "planted" not in first
    assert url_uri(first) == first, "an export of ours can be a list again"


@pytest.mark.parametrize(
    "cell",
    [
        "https://h.invalid/a.jpg{}|https://h.invalid/b.jpg{}",
        "https://h.invalid/a.jpg{},https://h.invalid/b.jpg{}; //h.invalid/c{}",
        "a.jpg{},b.jpg",
        "This one?https://h.invalid/a.jpg{}",
        "HTTPS://h.invalid/a.jpg{}#variant-7",
        '["https://h.invalid/a.jpg{}", "https:\\/\\/h.invalid\\/b.jpg{}"]',
        "See (https://h.invalid/a{}). Is it red? Size #4, a=b, me@h.invalid",
        "<img src='s3://bucket/a.jpg{}'>",
    ],
)
@pytest.mark.parametrize("ampersand", ["&", "&amp;", "\\u0026"])
def test_only_the_secret_leaves_a_cell(cell, ampersand):
    signed = cell.replace("{}", "?" + SIGNED.replace("&", ampersand))
    assert without_secrets(signed) == cell.replace("{}", "")
    assert re.search(MAY_HOLD_A_SECRET, signed)


def test_passwords_and_tokens_in_fragments_go_too():
    text = (
        "ftp://me:planted@h.invalid/a https://h.invalid/#access_token=planted https://h.invalid/@me?utm_source=letter"
    )
    assert without_secrets(text) == "ftp://h.invalid/a https://h.invalid/ https://h.invalid/@me?utm_source=letter"


@pytest.mark.parametrize("path", ["a.jpg;JSESSIONID={}", "exp=1~acl=*~hmac={}/a.jpg", "bot1:{}/a.jpg"])
def test_a_secret_leaves_the_path_of_a_link_in_a_cell(path):
    secret = "0123456789abcdef" * 2
    cell = f"See https://h.invalid/{path.format(secret)} now"
    assert re.search(MAY_HOLD_A_SECRET, cell)
    assert re.fullmatch(r"See \S+/a\.jpg now", without_secrets(cell)) and secret not in without_secrets(cell)


def test_a_message_keeps_its_words_and_loses_its_keys(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "plantedword")
    headers = json.dumps({"Authorization": "Bearer planted", "api_key": "planted"})
    message = safe_message(f"No credit\nfor plantedword, sk-planted, planted0123456789abcdef: {headers}")
    assert message.startswith("No credit for [hidden]") and "planted" not in message
