"""A reverse proxy that serves the app under a root path, and a page that holds it in a frame, as a Space does."""

import http.client
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROOT_PATH = "/some/lab"
# As on the Hub, the link's query and fragment go on to the frame, and the page answers for the visitor's quota.
FRAME = """<!doctype html><body style="margin: 0"><iframe style="width: 100vw; height: 100vh; border: 0"></iframe>
<script>
document.querySelector("iframe").src = "APP/" + location.search + location.hash;
onmessage = ({ data, ports, source }) => {
  if (data === "supports-zerogpu-headers") source.postMessage(data, "*");
  if (data === "zerogpu-headers") ports[0].postMessage({ "x-ip-token": "framed" });
};
</script>"""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(ROOT_PATH):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(FRAME.replace("APP", self.server.app_address).encode())
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.app_port)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            upstream.request(self.command, self.path.removeprefix(ROOT_PATH), body, dict(self.headers))
            response = upstream.getresponse()
        except OSError:
            return self.send_error(502)
        self.send_response(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection", "date", "server"):
                self.send_header(name, value)
        self.end_headers()
        with suppress(OSError, http.client.HTTPException):  # either side may hang up
            while chunk := response.read1():
                self.wfile.write(chunk)
        upstream.close()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def proxying(app_port, app_address=None):
    """Gives the proxy's own address. Any path outside the root is a page with `app_address` in a frame."""
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.app_port, server.app_address = app_port, app_address
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
