"""A web server on loopback that has one file."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Origin(BaseHTTPRequestHandler):
    """It serves `file` with `headers`, answers conditions, and lists its `statuses`."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        headers, status = self.server.headers, 200
        conditions = [("If-None-Match", "ETag"), ("If-Modified-Since", "Last-Modified")]
        asked = [(self.headers[ask], headers.get(name)) for ask, name in conditions]
        if next((given == ours for given, ours in asked if given), False):
            headers, status = self.server.headers_of_304, 304
        if self.path == "/moved":
            headers, status = {"Location": self.server.location, "Cache-Control": "max-age=99"}, 302
        self.server.statuses.append(status)
        self.send_response_only(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if status == 200:
            self.wfile.write(self.server.file)


@contextmanager
def serving_origin(file, headers):
    with ThreadingHTTPServer(("127.0.0.1", 0), Origin) as server:
        server.file, server.headers, server.headers_of_304, server.statuses = file, headers, {}, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url, server.location = f"http://{server.host}/a", "/a"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
