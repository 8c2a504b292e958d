"""An HTTP proxy before a server on loopback, which can cut, refuse or hold up a request."""

import contextlib
import http.client
import http.server
import ssl
import threading
import time
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes


class Refusal(NamedTuple):
    """An error as S3 words it."""

    status: int
    code: str = ""
    headers: tuple = ()


class Spaces(NamedTuple):
    """S3's slow answer: a 200 at once, a space every few seconds, and then the real body."""

    seconds: float


class Gateway:
    """`fate(request)` runs before each request. It returns None, "cut", a Refusal or Spaces.

    With `certificate`, the paths of a certificate and its key, it serves TLS.
    """

    def __init__(self, port, fate=lambda _: None, certificate=None):
        self.requests = requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def log_message(self, *_):
                pass

            def send(self, status, headers, content=b"", cut=False):
                head = [f"HTTP/1.1 {status} .", "Connection: close"]
                head += [f"{k}: {v}" for k, v in headers if k.lower() != "transfer-encoding"]
                whole = "\r\n".join([*head, "", ""]).encode() + content
                # A request that is cut has had its effect, and half of a reply's body arrives.
                half = whole[: len(whole) - len(content) // 2] if len(content) > 4096 else b""
                self.wfile.write(half if cut else whole)

            def answer(self, request, outcome):
                if isinstance(outcome, Refusal):
                    text = f"<Error><Code>{outcome.code}</Code><Message>No.</Message></Error>"
                    body = text.encode() * (request.method != "HEAD")
                    length = ("Content-Length", len(body))
                    return self.send(outcome.status, [*outcome.headers, length], body)
                server = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
                with contextlib.closing(server):
                    server.request(self.command, self.path, request.body, dict(self.headers))
                    reply = server.getresponse()
                    content = reply.read()
                if not isinstance(outcome, Spaces):
                    return self.send(reply.status, reply.getheaders(), content, outcome == "cut")
                declaration, end, rest = content.rpartition(b"?>")
                self.send(200, [], declaration + end)
                for _ in range(int(outcome.seconds / 5)):
                    time.sleep(5)
                    self.wfile.write(b" ")
                self.wfile.write(rest)

            def forward(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.close_connection = True
                request = Request(self.command, self.path, self.headers, body)
                outcome = fate(request)
                requests.append(request._replace(body=b""))
                with contextlib.suppress(ConnectionError):
                    self.answer(request, outcome)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 128

        self._server = Server(("127.0.0.1", 0), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
