"""A visitor to the app, who sends the page's own events over HTTP."""

import json
from typing import Any

import httpx


class Visitor:
    """Calls the page's events as assets/scripts/gradio.js does."""

    def __init__(self, address: str, headers: dict[str, str] | None = None) -> None:
        self.client = httpx.Client(base_url=address, timeout=600, headers=headers)

    def panel(self, name: str, **settings: Any) -> dict[str, Any]:
        """The finished panel, with the defaults for all settings but these."""
        event = f"/gradio_api/call/page_{name}"
        queued = self.client.post(event, json={"data": [json.dumps(settings)]}).raise_for_status().json()
        last_message = self.client.get(f"{event}/{queued['event_id']}").text.rpartition("\ndata: ")[2]
        return json.loads(json.loads(last_message)[0])
