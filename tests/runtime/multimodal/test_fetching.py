"""Images by URL, from servers that these tests start on loopback."""

import contextlib
import http.server
import socket
import threading
import urllib.parse

import pytest

from lmkiln import UsageError
from lmkiln.runtime.multimodal import fetching
from lmkiln.runtime.multimodal.fetching import MAX_BYTES, Fetcher

CONTENT = b"the picture"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        path, _, query = self.path.partition("?")
        with contextlib.suppress(ConnectionError):
            if path in ("/to", "/loop"):
                self.answer(302, Location=urllib.parse.unquote(query) or "/loop")
            elif path == "/missing":
                self.answer(404)
            elif path == "/declared":
                self.answer(200, **{"Content-Length": MAX_BYTES + 1})
            elif path == "/endless":
                self.answer(200)
                while True:
                    self.wfile.write(bytes(1 << 20))
            elif path == "/slow":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + b"\r\n" * (query == "body"))
                while not self.server.closing.wait(0.02):
                    self.wfile.write(b"x")
            else:
                self.answer(200)
                self.wfile.write(self.server.content)

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(content=CONTENT):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.closing, server.host = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        server.content = content
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def listed():
    with serving() as server:
        yield server


@pytest.fixture
def other():
    with serving() as server:
        yield server


def test_a_listed_host_is_fetched_from_directly(listed, other, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{other.host}")
    assert Fetcher([listed.host]).read(f"http://{listed.host}/a café.png?size=a%20b#top") == CONTENT
    assert Fetcher(["127.0.0.1"]).read(f"HTTP://{listed.host}") == CONTENT
    assert (listed.seen, other.seen) == (["/a%20caf%C3%A9.png?size=a%20b", "/"], [])


def test_redirects_are_followed_only_among_listed_hosts(listed, other):
    assert Fetcher([listed.host]).read(f"http://{listed.host}/to?/here") == CONTENT
    away = f"http://{listed.host}/to?http://{other.host}/there"
    with pytest.raises(UsageError, match="is not listed"):
        Fetcher([listed.host]).read(away)
    assert other.seen == []
    assert Fetcher([listed.host, other.host]).read(away) == CONTENT


def test_a_redirect_cannot_name_a_file(listed, tmp_path):
    (path := tmp_path / "private.png").write_bytes(CONTENT)
    with pytest.raises(UsageError, match="must be a data:, http: or https: one"):
        Fetcher([listed.host]).read(f"http://{listed.host}/to?{path.as_uri()}")


@pytest.mark.parametrize(
    ("hosts", "url"),
    [
        ([], "https://images.invalid/a.png"),
        (["images.invalid"], "http://images.invalid.other.invalid/"),
        (["images.invalid"], "http://sub.images.invalid/"),
        (["images.invalid"], "http://images.invalid@other.invalid/"),
        (["images.invalid"], "http://other.invalid#@images.invalid/"),
        (["images.invalid:443"], "http://images.invalid/"),
    ],
)
def test_an_unlisted_host_is_refused_before_any_lookup(monkeypatch, hosts, url):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **keywords: pytest.fail("it was looked up"))
    with pytest.raises(UsageError, match="is not listed with --image-host"):
        Fetcher(hosts).read(url)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{}/missing", "status 404"),
        ("http://{}/loop", "redirects more than 5 times"),
        ("http://{}/declared", "larger than the limit"),
        ("http://{}/endless", "larger than the limit"),
        ("http://{}x/", "malformed"),
        ("http://{}/to?http://[", "malformed"),
    ],
)
def test_a_failed_fetch_names_its_cause(listed, url, cause):
    with pytest.raises(UsageError, match=cause):
        Fetcher([listed.host]).read(url.format(listed.host))


@pytest.mark.parametrize("stage", ["headers", "body"])
def test_a_host_that_trickles_is_cut_off(listed, monkeypatch, stage):
    monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.3)
    with pytest.raises(UsageError, match="did not send it within"):
        Fetcher([listed.host]).read(f"http://{listed.host}/slow?{stage}")


@pytest.mark.parametrize("host", ["", "*", "https://images.invalid", "a.invalid/b", "a.invalid:x", "a.invalid,b"])
def test_a_host_that_could_never_match_is_refused(host):
    with pytest.raises(UsageError, match="takes one HOST or HOST:PORT"):
        Fetcher([host])
