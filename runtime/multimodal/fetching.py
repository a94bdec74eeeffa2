"""The bytes behind an image's URL. No URL reads a local file, or reaches a host that the operator has not listed."""

import base64
import contextlib
import http.client
import socket
import string
import threading
import time
import urllib.parse
from collections.abc import Iterable, Iterator

from lmkiln.errors import UsageError

MAX_BYTES = 20 << 20
FETCH_SECONDS = 10.0  # for one image, redirects included

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp", "User-Agent": "lmkiln"}
_URL_SAFE = str.maketrans("-_", "+/", string.whitespace)


class Fetcher:
    """Reads data URLs, and downloads from the hosts that are allowed."""

    def __init__(self, hosts: Iterable[str]) -> None:
        """Each is HOST, for all of its ports, or HOST:PORT."""
        self._listed = set(map(_parse_host, hosts))

    def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return within_limit(_data(url))
        deadline = time.monotonic() + FETCH_SECONDS
        for _ in range(_MAX_REDIRECTS + 1):
            with self._get(url, deadline) as response:
                if response.status in _REDIRECTS and (location := response.getheader("Location")):
                    url = urllib.parse.urljoin(url, location)
                    continue
                if response.status != http.HTTPStatus.OK:
                    raise UsageError(f"its host answered with status {response.status}")
                _check_size(response.length or 0)
                return within_limit(response.read(MAX_BYTES + 1))
        raise UsageError(f"its host redirects more than {_MAX_REDIRECTS} times")

    @contextlib.contextmanager
    def _get(self, url: str, deadline: float) -> Iterator[http.client.HTTPResponse]:
        """It connects to the very name that was checked, and never through a proxy, which would parse the URL anew."""
        try:
            parts = urllib.parse.urlsplit(url)
            connection = self._connection(parts, max(deadline - time.monotonic(), 1e-3))
            with contextlib.closing(connection):
                connection.connect()
                with _cut_off(connection.sock, deadline):
                    target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
                    connection.request("GET", urllib.parse.quote(target, string.punctuation), headers=_HEADERS)
                    with connection.getresponse() as response:
                        yield response
        except TimeoutError as error:
            raise UsageError(f"its host did not send it within {FETCH_SECONDS:g} seconds") from error
        except (OSError, http.client.HTTPException) as error:
            raise UsageError(
                f"it could not be fetched ({type(error).__name__})"
            ) from error  # its text may quote the host
        except ValueError as error:
            raise UsageError("its URL is malformed") from error

    def _connection(self, url: urllib.parse.SplitResult, timeout: float) -> http.client.HTTPConnection:
        if url.scheme not in _CONNECTIONS or not url.hostname:
            raise UsageError("its URL must be a data:, http: or https: one. In Python, give a file as a pathlib.Path")
        kind = _CONNECTIONS[url.scheme]
        port = kind.default_port if url.port is None else url.port
        if not self._listed & {(url.hostname, None), (url.hostname, port)}:
            raise UsageError(
                f"the host {url.hostname:.80} (port {port}) is not listed with --image-host. Send a data: URL instead"
            )
        return kind(url.hostname, port, timeout=timeout)


def within_limit(content: bytes) -> bytes:
    _check_size(len(content))
    return content


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")


def _data(url: str) -> bytes:
    """The bytes of a data URL. Its declared type is ignored, because clients often get it wrong."""
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise UsageError("a data: URL must begin like data:image/png;base64,")
    digits = urllib.parse.unquote(payload).translate(_URL_SAFE).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise UsageError("its data: URL is not valid base64") from error


def _parse_host(given: str) -> tuple[str, int | None]:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{given}")
        if parts.hostname and parts.netloc == given and not set(given) & set("@*, "):
            return parts.hostname, parts.port
    raise UsageError(f"--image-host takes one HOST or HOST:PORT, not {given!r}.")


@contextlib.contextmanager
def _cut_off(connection: socket.socket, deadline: float) -> Iterator[None]:
    """Ends a connection at the deadline.

    A socket's own timeout restarts with every byte, so a slow host could evade it.
    """
    expired = threading.Event()

    def cut() -> None:
        expired.set()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(deadline - time.monotonic(), cut)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if expired.is_set():
            raise TimeoutError
