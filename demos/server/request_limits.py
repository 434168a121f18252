"""Limits the size of a request and the sum of uploads, and refuses files by URL and routes that the app never uses."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .hosting import MB, Hosting

_BODY_BYTES = 16 * MB  # the largest paste, with every character escaped
_UNUSED = re.compile(
    r"/gradio_api/(run-history|process_recording|(undo-)?vibe|deep_link|stream/|proxy=|file[=/]https?:)"
)
_OWN_HOST_ONLY = (b"content-security-policy", b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:")


class RequestLimits:
    def __init__(self, app: ASGIApp, hosting: Hosting) -> None:
        self.app, self.hosting = app, hosting
        self.arriving = 0  # bytes promised by the uploads under way

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def refuse(status: int, message: str) -> None:
            await JSONResponse({"error": message, "detail": message}, status)(scope, receive, send)

        async def with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), _OWN_HOST_ONLY]
            await send(message)

        if _UNUSED.search(scope["path"]):
            return await refuse(404, "Not found.")
        if scope["method"] != "POST":
            return await self.app(scope, receive, with_policy)
        request = Request(scope, receive)
        if scope["path"].endswith("/gradio_api/upload"):
            if "content-length" not in request.headers or "transfer-encoding" in request.headers:
                return await refuse(411, "An upload must state its length.")
            size = int(request.headers["content-length"])
            stored = await run_in_threadpool(_stored_bytes)
            if stored + self.arriving + size > self.hosting.stored_bytes:
                return await refuse(413, "The server has no room for this upload. Try later, or run the app yourself.")
            self.arriving += size
            try:
                return await self.app(scope, receive, send)
            finally:
                self.arriving -= size

        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > _BODY_BYTES:
                return await refuse(413, f"The request is over {_BODY_BYTES // MB} MB. Upload the examples as a file.")
        if _names_a_remote_file(body):
            return await refuse(400, "Files cannot be given by URL. Upload them.")
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send)


def _stored_bytes() -> int:
    total = 0
    for path in Path(get_upload_folder()).glob("*/*"):
        with suppress(OSError):  # cleaned up meanwhile
            total += os.path.getsize(path)
    return total


def _names_a_remote_file(body: bytearray) -> bool:
    """Gradio would download a file that a request names by URL, whatever its size."""
    paths: list[Any] = []
    with suppress(ValueError, RecursionError):  # Gradio refuses what is not JSON
        json.loads(body, object_hook=lambda found: paths.append(found.get("path")))
    return any(isinstance(path, str) and "://" in path for path in paths)
