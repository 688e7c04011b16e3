"""Fetching the URLs of a list, which is not trusted. No error quotes a URL, as that may hold a signature."""

import logging
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from string import punctuation
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import Retry
from urllib3.exceptions import HTTPError, InvalidHeader, LocationValueError, NewConnectionError, ProxyError
from urllib3.util import Url, parse_url

from ray_caption.config.settings import UrlSettings
from ray_caption.errors import InputError
from ray_caption.sources.deadlines import with_deadlines, within
from ray_caption.storage.filesystem import FileInfo, FileTooLargeError

_TRIES, _FIRST_PAUSE_SECONDS = 4, 0.5
_MAX_REDIRECTS = 5
_CONNECT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 60
_FAILURES_OF_A_DEAD_HOST = 8
_POOLS = 64
_PLACEHOLDER = re.compile(
    r"(?<![a-z])((photo|image|img)?(unavailable|not.?available|not.?found|missing|removed|deleted|placeholder)"
    r"|no.?(image|img|photo|picture))(?![a-z])|^404\.",
    re.IGNORECASE,
)
_OPT_OUTS = {"noai", "noimageai"}
_INNER_NAME = re.compile(r"[^.]*\.?|.*\.(internal|local|localhost|localdomain|lan|corp|home\.arpa)\.?")

# urllib3 logs whole URLs.
_is_downloading = ContextVar("is_downloading", default=False)
for _logger in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_logger).addFilter(lambda record: not _is_downloading.get())
_NAT64 = ip_network("64:ff9b::/96")
_AZURE_HOST_AGENT = ip_address("168.63.129.16")  # A public number, which only a machine in Azure can reach


class HostError(ConnectionError):
    """One web server failed, which says nothing about the others or about the image."""


class PrivateAddressError(PermissionError):
    """The URL leads into a private network."""


class OptedOutError(PermissionError):
    """The photo's owner does not want it in a training set."""


class _ServerFaultError(HostError):
    """Status 500. It may be one broken image's, and shows that the host lives."""


class _ProxyFaultError(ConnectionError):
    """It stops a job as an outage of storage does, and says nothing about the host."""

    def __str__(self) -> str:
        return "the proxy does not answer, or wants a password; check HTTP_PROXY and HTTPS_PROXY"


@dataclass
class _Host:
    slots: threading.Semaphore
    addresses: list[str] = field(default_factory=list)
    paused_until: float = 0
    failures_in_a_row: int = 0


class Downloader:
    """One task's connections, and what it has learned of each host. Many threads may use it at once."""

    def __init__(self, settings: UrlSettings) -> None:
        self._settings = settings
        self._pools = with_deadlines(urllib3.PoolManager(_POOLS, maxsize=settings.reads_per_host, retries=False))
        self._proxies: dict[str, urllib3.ProxyManager] = {}
        self._proxy_urls = getproxies()
        self._hosts: dict[tuple[str, int], _Host] = {}

    def close(self) -> None:
        for pools in (self._pools, *self._proxies.values()):
            pools.clear()

    def read(self, url: str, max_bytes: int) -> tuple[bytes, str | None]:
        """The content, and its version if the server gives one."""
        return self._fetch(url, min(max_bytes, self._settings.max_url_bytes))

    def version(self, url: str) -> str | None:
        """None if the server does not tell, or the request fails."""
        try:
            return self._fetch(url, None)[1]
        except OSError:
            return None

    def _fetch(self, url: str, limit: int | None) -> tuple[bytes, str | None]:
        """Without a limit, only the version is wanted."""
        marked, listed = _is_downloading.set(True), url
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                reply, data = self._request_until_answered(_parsed(url), limit)
                location = reply.get_redirect_location()
                if not location:
                    _check_status(reply.status)
                    if self._settings.skip_noai:
                        _check_opt_out(reply.headers)
                    return data, _version(reply.headers)
                # A header comes decoded as Latin-1. Its own bytes are what the server knows the address by.
                url = urljoin(url, quote(location, safe=punctuation, encoding="latin-1"))
                if _is_placeholder(url) and not _is_placeholder(listed):
                    raise FileNotFoundError("it redirects to a placeholder for photos that are gone")
        except (ValueError, LocationValueError):
            raise FileNotFoundError("it is not a valid web address, or redirects to one that is not") from None
        finally:
            _is_downloading.reset(marked)
        raise FileNotFoundError(f"it redirects more than {_MAX_REDIRECTS} times")

    def _request_until_answered(self, url: Url, limit: int | None) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        key = (url.host or "", url.port or (443 if url.scheme == "https" else 80))
        host = self._hosts.setdefault(key, _Host(threading.Semaphore(self._settings.reads_per_host)))
        with host.slots:
            seconds_left, attempt = self._settings.url_seconds, 0
            while True:
                _wait_for(host, key[0])
                started = time.monotonic()
                try:
                    answer = self._request(url, key[1], host, attempt, seconds_left, limit)
                except HostError as error:
                    seconds_left, attempt = seconds_left - (time.monotonic() - started), attempt + 1
                    if attempt == _TRIES or seconds_left <= 0:
                        host.failures_in_a_row += not isinstance(error, _ServerFaultError)
                        raise
                    time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
                else:
                    host.failures_in_a_row = 0
                    return answer

    def _request(
        self, url: Url, port: int, host: _Host, attempt: int, seconds: float, limit: int | None
    ) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        name = (url.host or "").strip("[]")
        headers = {"User-Agent": self._settings.user_agent, "Accept": "image/*,*/*;q=0.5", "Host": url.netloc or ""}
        headers |= urllib3.make_headers(basic_auth=unquote(url.auth)) if url.auth else {}
        headers |= {"Range": "bytes=0-0"} if limit is None else {}  # A signature seldom allows HEAD.
        timeout = urllib3.Timeout(total=seconds, connect=_CONNECT_SECONDS)
        options: dict[str, Any] = {"headers": headers, "redirect": False, "timeout": timeout, "preload_content": False}
        proxy = self._proxy_for(url)
        with _as_host_error(url.netloc or ""), within(seconds):
            host.addresses = host.addresses or self._look_up(name, port, proxied=proxy is not None)
            if proxy:
                reply = proxy.urlopen("GET", url._replace(auth=None, fragment=None).url, **options)
            else:
                # We connect to the very address that was checked, so a second look-up cannot swap it.
                address = host.addresses[attempt % len(host.addresses)]
                tls = {"server_hostname": name, "assert_hostname": name} if url.scheme == "https" else {}
                pool = self._pools.connection_from_host(address, port, url.scheme, tls)
                reply = pool.urlopen("GET", url.request_uri, **options)
            try:
                if proxy and reply.status == 407:
                    raise _ProxyFaultError
                if reply.status in (408, 429) or reply.status >= 500:
                    host.paused_until = max(host.paused_until, time.monotonic() + retry_after(reply.headers))
                    raise (_ServerFaultError if reply.status == 500 else HostError)(f"{name} answered {reply.status}")
                return reply, _body(reply, limit) if limit and reply.status == 200 else b""
            finally:
                if not reply.closed:  # The rest of its body would be taken for the next reply.
                    reply.close()
                reply.release_conn()

    def _proxy_for(self, url: Url) -> urllib3.ProxyManager | None:
        """The one that HTTP_PROXY, HTTPS_PROXY or ALL_PROXY names, unless NO_PROXY has the host."""
        address = self._proxy_urls.get(url.scheme or "") or self._proxy_urls.get("all")
        if not address or proxy_bypass(url.netloc or ""):
            return None
        if address not in self._proxies:
            self._proxies[address] = _proxy_pools(address, self._settings.reads_per_host)
        return self._proxies[address]

    def _look_up(self, name: str, port: int, proxied: bool) -> list[str]:
        try:
            addresses = [str(found[4][0]) for found in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)]
            is_private = not all(map(is_public, addresses))
        except socket.gaierror:
            if not proxied:
                raise
            # In many companies only the proxy can look up outside names.
            addresses, is_private = [name], bool(_INNER_NAME.fullmatch(name))
        if is_private and not self._settings.allow_private_urls:
            raise PrivateAddressError(f"{name} has a private address. To fetch it, use `allow_private_urls=True`")
        return addresses


def _parsed(url: str) -> Url:
    parsed = parse_url(url)
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ValueError("not a web address")
    return parsed


def _proxy_pools(address: str, connections: int) -> urllib3.ProxyManager:
    try:
        proxy = _parsed(address if "://" in address else f"http://{address}")
    except ValueError:  # The message does not repeat the address, as it may hold a password.
        raise InputError("HTTP_PROXY, HTTPS_PROXY and ALL_PROXY must be of the form http://HOST:PORT.") from None
    headers = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth)) if proxy.auth else {}
    url = proxy._replace(auth=None).url
    return with_deadlines(urllib3.ProxyManager(url, _POOLS, proxy_headers=headers, maxsize=connections, retries=False))


def _is_placeholder(url: str) -> bool:
    """By its name, such as Flickr's photo_unavailable.png or Imgur's removed.png."""
    return bool(_PLACEHOLDER.search(urlsplit(url).path.rpartition("/")[2]))


def _check_opt_out(headers: urllib3.HTTPHeaderDict) -> None:
    for line in headers.getlist("X-Robots-Tag"):
        first, colon, _ = line.lower().partition(":")
        # A line may begin with the name of the one robot that it is for.
        is_for_another = colon and "," not in first and not first.strip().startswith(("ray-caption", "max-", "unav"))
        if not is_for_another and _OPT_OUTS & set(re.split(r"[\s,:]+", line.lower())):
            raise OptedOutError("its server forbids training on it (X-Robots-Tag: noai)")


def _wait_for(host: _Host, name: str) -> None:
    """Keep to the pause that the host asked for. A host that is down is not asked again in this task."""
    pause = host.paused_until - time.monotonic()
    if pause > _LONGEST_PAUSE_SECONDS:
        raise HostError(f"{name} asked for a pause of over {_LONGEST_PAUSE_SECONDS} s")
    if host.failures_in_a_row >= _FAILURES_OF_A_DEAD_HOST:
        raise HostError(f"{name} failed on {_FAILURES_OF_A_DEAD_HOST} images in a row, so this one was not asked for")
    time.sleep(max(pause, 0))


@contextmanager
def _as_host_error(name: str) -> Iterator[None]:
    try:
        yield
    except (HostError, PrivateAddressError, FileTooLargeError, _ProxyFaultError):
        raise
    except ProxyError as error:
        # The proxy's refusal of one host comes as a bare OSError. All else is a fault of the proxy itself.
        if type(error.original_error) is OSError and " 407 " not in str(error.original_error):
            raise HostError(f"{name} cannot be reached through the proxy") from None
        raise _ProxyFaultError from None
    except (HTTPError, OSError) as error:
        fault = (
            "cannot be reached" if isinstance(error, NewConnectionError | socket.gaierror) else "gave no whole answer"
        )
        raise HostError(f"{name} {fault} ({type(error).__name__})") from None


def _check_status(status: int) -> None:
    if status in (404, 410):
        raise FileNotFoundError(f"the server answered {status}")
    if status not in (200, 206):
        raise PermissionError(f"the server answered {status}")


def _version(headers: Mapping[str, str]) -> str | None:
    return headers.get("ETag", "").removeprefix("W/").strip('"') or headers.get("Last-Modified")


def _body(reply: urllib3.BaseHTTPResponse, limit: int) -> bytes:
    data, announced = bytearray(), reply.length_remaining or 0
    while max(len(data), announced) <= limit:
        piece = reply.read1(1 << 16)
        if not (piece or data or "Content-Length" in reply.headers):
            raise ConnectionResetError  # Headers that break off look like those of an empty file.
        if not piece:
            return bytes(data)
        data += piece
    raise FileTooLargeError(FileInfo("", max(len(data), announced), _version(reply.headers) or ""), limit)


def is_public(text: str) -> bool:
    """False for private, loopback, link-local and other special addresses, also when IPv6 wraps one."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        wrapped = address.ipv4_mapped or address.sixtofour or translated
        if wrapped:
            return is_public(str(wrapped))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved or address == _AZURE_HOST_AGENT)


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks us to wait. 0 if it does not say, or not readably."""
    try:
        return Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0
