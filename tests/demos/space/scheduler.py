"""A stand-in for ZeroGPU's scheduler, which the `spaces` package asks for each lease."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

DAILY_SECONDS = 120  # of an anonymous visitor


class Scheduler(ThreadingHTTPServer):
    """A visitor is known by their token. "spent" has no quota left, and "queued" waits until `may_go_on` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.leases = []  # (token, seconds)
        self.has_queued, self.may_go_on = threading.Event(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        url = urlsplit(self.path)
        status, answer = self.schedule(dict(parse_qsl(url.query))) if url.path == "/schedule" else (200, {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def schedule(self, query):
        token, seconds = query.get("token"), int(query["durationSeconds"])
        if token == "queued":
            self.server.has_queued.set()
            self.server.may_go_on.wait(300)
        if token in ("spent", "queued") or seconds > DAILY_SECONDS:
            return 429, {"left": 0, "wait": 3600}
        self.server.leases.append((token, seconds))
        return 200, {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": "allowed"}

    def log_message(self, *_):
        pass


@contextmanager
def scheduling():
    with Scheduler() as scheduler:
        threading.Thread(target=scheduler.serve_forever, daemon=True).start()
        yield scheduler
        scheduler.shutdown()
