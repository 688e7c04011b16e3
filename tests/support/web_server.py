"""A scripted web server of photos, on loopback."""

import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        pass  # A client may hang up at any time.


@contextmanager
def web_server(tls=None):
    """Put bytes into `files`, by path. `script` gets each request, and returns None or (status, headers, body)."""
    state = SimpleNamespace(files={}, script=lambda request: None, requests=[], open=0, most_open=0)
    counting = threading.Lock()

    def usual_answer(path):
        data = state.files.get(path.partition("?")[0])
        return (404, {}, b"") if data is None else (200, {"ETag": f'"{zlib.crc32(data)}"'}, data)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            request = SimpleNamespace(path=self.path, headers=self.headers, time=time.monotonic())
            with counting:
                state.requests.append(request)
                state.open += 1
                state.most_open = max(state.most_open, state.open)
            status, headers, body = state.script(request) or usual_answer(self.path)
            with counting:
                state.open -= 1
            is_whole = isinstance(body, bytes)
            self.close_connection = not is_whole
            with suppress(OSError):
                self.send_response_only(status)
                for name, value in ({"Content-Length": len(body)} | headers if is_whole else headers).items():
                    self.send_header(name, value)
                self.end_headers()
                for piece in [body] if is_whole else body:
                    self.wfile.write(piece)

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        state.port = server.server_address[1]
        state.url = f"http://127.0.0.1:{state.port}"
        try:
            yield state
        finally:
            server.shutdown()


@contextmanager
def dripping_server(pieces):
    """Yields its URL. Its headers come a byte at a time, 20 a second, and break off after so many."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nServer: ")
            for _ in range(pieces):
                time.sleep(0.05)
                self.wfile.write(b"x")

        def do_POST(self):
            self.do_GET()

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
