"""Lists of URLs, against servers that the test starts on loopback."""

import gzip
import itertools
import logging
import socket
import ssl
import subprocess
import threading
import time

import pandas as pd
import pytest

import ray_caption
from ray_caption import InputError, RayCaptionError, TemporaryError
from ray_caption.config.settings import UrlSettings
from ray_caption.sources import downloads
from ray_caption.sources.downloads import is_public
from ray_caption.sources.urls import url_uri
from tests.support.s3_server import free_port
from tests.support.scenes import scene_bytes
from tests.support.web_server import dripping_server, web_server

SIGNATURE = "X-Amz-Credential=secret1&X-Amz-Date=20260101&X-Amz-Signature=secret2"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(downloads, "_FIRST_PAUSE_SECONDS", 0.001)
    with web_server() as server:
        server.files = {f"/{number}.jpg": scene_bytes(number) for number in range(40)}
        server.urls = [server.url + path for path in server.files]
        yield server


@pytest.fixture
def rows(caption, tmp_path):
    def run(urls, **settings):
        (tmp_path / "urls.txt").write_text("\n".join(urls))
        run.last = caption(tmp_path / "urls.txt", tmp_path / "out", **{"allow_private_urls": True} | settings)
        return pd.read_parquet(tmp_path / "out").set_index("uri").loc[list(map(url_uri, urls))]

    return run


@pytest.fixture
def names(monkeypatch):
    """Made-up host names, each with the addresses that its look-ups give in turn."""
    table, real = {}, socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *a, **k: real(next(table[host]) if host in table else host, *a, **k)
    )
    return table


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "127.9.9.9",
        "0.0.0.0",
        "10.0.0.1",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.169.254",
        "100.100.100.200",
        "168.63.129.16",
        "224.0.0.1",
        "255.255.255.255",
        "::1",
        "::",
        "fe80::1%1",
        "fec0::1",
        "fd00:ec2::254",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::127.0.0.1",
        "64:ff9b::a9fe:a9fe",
        "2002:a00:1::",
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_public_addresses(address):
    assert is_public(address)


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        (f"a?versionId=3&{SIGNATURE}", "a?versionId=3"),
        ("a?AWSAccessKeyId=x&Expires=1&Signature=x", "a"),
        ("a?w=2&Policy=x&Signature=x&Key-Pair-Id=x", "a?w=2"),
        ("a?x-goog-signature=x&amp;X-Goog-Date=1", "a"),
        ("a?sp=r&st=1&se=2&spr=https&sv=2024&sr=b&sig=x", "a"),
        ("a.jpg?alt=media&token=x&expires=5", "a.jpg?alt=media"),
        ("a.jpg?s=2&se=3&expires=4&id=&x#top", "a.jpg?s=2&se=3&expires=4&id=&x"),
    ],
)
def test_a_uri_is_its_url_without_the_signature(listed, stored):
    assert url_uri(f"HTTPS://me:pass@word@host.invalid/{listed}") == f"https://host.invalid/{stored}"


def test_a_token_that_may_name_the_photo_is_hidden_and_still_tells_photos_apart():
    first, second = (url_uri(f"https://host.invalid/get?token=secret{number}") for number in (1, 2))
    assert first != second and "secret" not in first


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "photos.test"]
)
def test_a_private_address_is_never_asked(rows, server, names, host):
    names["photos.test"] = itertools.repeat("127.0.0.1")
    urls = [f"http://{host}:{server.port}/1.jpg"]
    with pytest.raises(RayCaptionError, match="private_url.*allow_private_urls=True"):
        rows(urls, allow_private_urls=False)
    assert server.requests == []


def test_private_urls_are_fetched_once_they_are_allowed(rows, server):
    assert set(rows(server.urls, allow_private_urls=False, max_failed_share=1).error_kind) == {"private_url"}
    assert rows(server.urls).caption.count() == 40


def test_neither_a_redirect_nor_a_second_look_up_leads_to_a_private_address(rows, server, names, monkeypatch):
    # One loopback address stands for the public internet.
    monkeypatch.setattr(downloads, "is_public", lambda address: address == "127.0.0.1")
    names["swaps.test"] = itertools.chain(["127.0.0.1"], itertools.repeat("127.0.0.2"))
    moves = {
        "/in": f"http://127.0.0.2:{server.port}/1.jpg",
        "/out": "/2.jpg",
        "/file": "file:///etc/hosts",
        "/loop": "/loop",
    }
    server.script = lambda request: (302, {"Location": moves[request.path]}, b"") if request.path in moves else None
    table = rows(
        [*(server.url + path for path in moves), f"http://swaps.test:{server.port}/3.jpg"], allow_private_urls=False
    )
    assert table.error_kind.fillna("").tolist() == ["private_url", "", "missing", "missing", ""]
    assert [each.headers["Host"] for each in server.requests if each.path == "/3.jpg"] == [f"swaps.test:{server.port}"]


def test_tls_is_checked_against_the_name(rows, names, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=right.test -addext subjectAltName=DNS:right.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(downloads, "_FIRST_PAUSE_SECONDS", 0)
    names["right.test"] = names["wrong.test"] = itertools.repeat("127.0.0.1")
    with web_server(tls) as server:
        server.files["/1.jpg"] = scene_bytes(1)
        table = rows([f"https://{name}.test:{server.port}/1.jpg" for name in ("right", "wrong")])
    assert table.error_kind.fillna("").tolist() == ["", "host_failed"]
    assert "SSLError" in table.error.iloc[1]


def test_each_bad_answer_costs_one_row(rows, server):
    def drip():
        for _ in range(200):
            time.sleep(0.05)
            yield b"x"

    answers = {
        "/forbidden": (lambda: (403, {}, b""), "denied"),
        "/gone": (lambda: (410, {}, b""), "missing"),
        "/page": (lambda: (200, {}, b"<!doctype html><h1>Sold out</h1>"), "corrupt"),
        "/announced": (lambda: (200, {"Content-Length": 10**9}, iter([b"x"])), "too_large"),
        "/unannounced": (lambda: (200, {}, itertools.repeat(b"x" * 10**5, 10**4)), "too_large"),
        "/packed": (lambda: (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(10**7))), "too_large"),
        "/cut": (lambda: (200, {"Content-Length": 999}, iter([b"x"])), "host_failed"),
        "/drip": (lambda: (200, {}, drip()), "host_failed"),
        "/silent": (lambda: time.sleep(4), "host_failed"),
        "/broken": (lambda: (500, {}, b""), "host_failed"),
    }
    server.script = lambda request: answers[request.path][0]() if request.path in answers else None
    urls = [server.url + path for path in answers] + ["http://", "http://a b:c/", *server.urls]
    with pytest.raises(TemporaryError, match="4 of the requests failed"):
        rows(urls, max_url_bytes=10**6, url_seconds=2)
    table = rows(urls, url_seconds=0.3, max_failed_share=1)
    assert rows.last.planned == 4
    assert table.error_kind.fillna("").tolist() == [kind for _, kind in answers.values()] + ["missing"] * 2 + [""] * 40


def test_a_dead_host_costs_only_its_own_rows(rows, server, tmp_path):
    dead, server.files = f"http://127.0.0.1:{free_port()}", {f"/{number}": scene_bytes(0) for number in range(450)}
    urls = [f"{dead}/{number}" for number in range(250)] + [f"{server.url}/gone{number}" for number in range(150)]
    table = rows(urls + [server.url + path for path in server.files])
    assert (rows.last.succeeded, rows.last.failures) == (450, {"host_failed": 250, "missing": 150})
    assert table.error.str.contains("not asked").sum() > 150
    assert ray_caption.status(tmp_path / "out")["complete"]


def test_retry_after_is_kept_to(rows, server):
    waiting = [(429, {"Retry-After": "1"}, b"")]
    server.script = lambda request: waiting.pop() if waiting else None
    assert rows(server.urls[:3], reads_per_host=1).caption.count() == 3
    assert server.requests[1].time - server.requests[0].time >= 1

    server.requests.clear()
    server.script = lambda request: (503, {"Retry-After": "3600"}, b"")
    with pytest.raises(TemporaryError, match="asked for a pause"):
        rows(server.urls, reads_per_host=1)
    assert len(server.requests) == 1


def test_many_are_in_flight_up_to_the_hosts_limit(rows, server):
    together = threading.Barrier(4, timeout=30)
    server.script = lambda request: together.wait() is None or None
    assert rows(server.urls, reads_per_host=4).caption.count() == 40
    assert server.most_open == 4


def test_a_signature_is_sent_and_kept_nowhere(caption, server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.script = lambda request: None if "Signature=secret" in request.path else (403, {}, b"")
    urls = [f"{url}?{SIGNATURE}" for url in (*server.urls[:3], f"{server.url}/gone.jpg")]
    table = pd.DataFrame({"url": "https://shop.invalid/page", "image_url": urls, "small": urls, "caption": "old"})
    table.to_csv(tmp_path / "list.csv", index=False)
    assert caption(tmp_path / "list.csv", tmp_path / "out", allow_private_urls=True).succeeded == 3
    stored = pd.read_parquet(tmp_path / "out")
    assert stored.uri.tolist()[:3] == stored.small.tolist()[:3] == server.urls[:3]
    assert set(stored.input_caption) == {"old"}
    assert "secret" not in stored.to_json() + caplog.text

    table.replace("secret2", "secret3", regex=True).to_csv(tmp_path / "list.csv", index=False)
    assert caption(tmp_path / "list.csv", tmp_path / "out", allow_private_urls=True).planned == 0


def test_a_password_goes_only_to_its_own_host(rows, server):
    with web_server() as other:
        other.script = lambda request: (302, {"Location": server.urls[0]}, b"")
        assert rows([other.url.replace("//", "//me:p%40ss@") + "/a"]).caption.count() == 1
    assert [each.requests[0].headers["Authorization"] for each in (other, server)] == ["Basic bWU6cEBzcw==", None]


def test_only_a_list_for_caption_is_fetched(caption, server, tiny_model, tmp_path):
    with pytest.raises(InputError, match="only be an entry of a list"):
        caption(server.urls[0], tmp_path / "out")
    with pytest.raises(InputError, match="only be an entry of a list"):
        ray_caption.Captioner(tiny_model).caption(server.urls[0])
    (tmp_path / "captions.csv").write_text(f"url,caption\n{server.urls[0]},a ball\n")
    with pytest.raises(InputError):
        ray_caption.prepare(tmp_path / "captions.csv", tmp_path / "work")
    assert server.requests == []


def test_a_host_that_has_served_rows_is_not_taken_for_dead(rows, server, tmp_path):
    rows(server.urls[:30])
    server.script = lambda request: (503, {}, b"")
    for _ in range(2):
        with pytest.raises(TemporaryError, match="10 of the requests failed"):
            rows(server.urls)
        assert not ray_caption.status(tmp_path / "out")["complete"]
    server.script = lambda request: None
    assert rows(server.urls).caption.count() == 40


@pytest.mark.parametrize("pieces", [400, 1])
def test_headers_that_drip_or_break_off_are_a_passing_fault(pieces, monkeypatch):
    monkeypatch.setattr(downloads, "_TRIES", 1)
    with dripping_server(pieces) as url:
        started = time.monotonic()
        with pytest.raises(downloads.HostError, match="no whole answer"):
            downloads.Downloader(UrlSettings(allow_private_urls=True, url_seconds=0.5)).read(f"{url}/a.jpg", 1000)
        assert time.monotonic() - started < 10


def test_a_redirect_to_a_placeholder_is_missing_and_one_with_accents_is_followed(rows, server):
    moves = {"/gone.jpg": "/photo_unavailable.png", "/old.jpg": "/café.jpg".encode().decode("latin-1")}
    moves |= {"/missing-cat.jpg": "/new/missing-cat.jpg"}
    served = ("/photo_unavailable.png", "/caf%C3%A9.jpg", "/new/missing-cat.jpg")
    server.files = dict.fromkeys(served, scene_bytes(1))
    server.script = lambda request: (302, {"Location": moves[request.path]}, b"") if request.path in moves else None
    table = rows([server.url + path for path in moves])
    assert table.error_kind.fillna("").tolist() == ["missing", "", ""]


def test_the_user_agent_can_be_set(rows, server):
    rows(server.urls[:1], user_agent="Archive/1.0 (me@example.org)")
    assert server.requests[0].headers["User-Agent"] == "Archive/1.0 (me@example.org)"
    with pytest.raises(InputError, match="user_agent"):
        rows(server.urls[:1], user_agent="a\r\nCookie: b")


def test_photos_that_opt_out_of_training_can_be_skipped(rows, server):
    tags = ["noindex, NoAI", "ray-caption: noimageai", "otherbot: noai", "noarchive"]
    server.script = lambda request: (200, {"X-Robots-Tag": tags[int(request.path[1])]}, scene_bytes(1))
    assert rows(server.urls[:4], skip_noai=True).error_kind.fillna("").tolist() == ["denied", "denied", "", ""]
    assert rows(server.urls[:4], retry_failed=True).caption.count() == 4


def test_a_proxy_is_used_and_private_addresses_stay_refused(rows, server, names, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("NO_PROXY", "direct.test")
    names["inner.test"] = names["direct.test"] = itertools.repeat("127.0.0.1")
    server.files["http://photos.invalid/1.jpg"] = scene_bytes(1)
    urls = ["http://photos.invalid/1.jpg", "http://inner.test/1.jpg", "http://wiki.internal/1.jpg", server.urls[0]]
    assert rows(urls, allow_private_urls=False, max_failed_share=1).error_kind.fillna("").tolist() == [
        "",
        *["private_url"] * 3,
    ]
    assert [each.headers["Proxy-Authorization"] for each in server.requests] == ["Basic bWU6cEBzcw=="]
    assert rows([f"http://direct.test:{server.port}/2.jpg"]).caption.count() == 1
    assert server.requests[-1].path == "/2.jpg"


def test_a_proxy_that_is_down_or_wants_a_password_is_an_outage(rows, server, monkeypatch):
    server.script = lambda request: (407, {}, b"")
    for proxy in (server.url, f"http://127.0.0.1:{free_port()}"):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        with pytest.raises(TemporaryError, match="check HTTP_PROXY"):
            rows(["http://photos.invalid/1.jpg"])
