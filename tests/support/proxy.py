"""A loopback proxy in front of a loopback server, which can delay or refuse requests."""

import http.client
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    daemon_threads = True


@contextmanager
def proxy(port, delay=0.0, refuse=lambda method, path: None, on_reply=lambda path, data: None, required_header=None):
    """Yields its own port. `refuse` may return an HTTP status and an S3 error code to answer with."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def setup(self):
            super().setup()
            self.upstream = http.client.HTTPConnection("127.0.0.1", port, timeout=60)

        def handle(self):
            with suppress(ConnectionError):  # Clients are killed on purpose.
                super().handle()

        def finish(self):
            self.upstream.close()
            super().finish()

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            time.sleep(delay)
            lacks_header = required_header and required_header not in self.headers
            if refusal := (403, "AccessDenied") if lacks_header else refuse(self.command, self.path):
                status, data = refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
                headers = [("Content-Length", str(len(data)))]
            else:
                passed = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
                self.upstream.request(self.command, self.path, body, passed)
                reply = self.upstream.getresponse()
                status, data = reply.status, reply.read()
                headers = [(name, value) for name, value in reply.getheaders() if name.lower() != "transfer-encoding"]
                headers += [] if reply.getheader("Content-Length") else [("Content-Length", str(len(data)))]
            on_reply(self.path, data)
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
