"""The stable endpoints for `gradio_client`. Every other event of the page is private."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from packing.lab import RECIPES

from ..checkpoints.worker import last
from ..data.rows import row_of
from ..server.hosting import Hosting
from ..state.settings import Settings
from ..ui.problems import explanation
from ..views import detector
from ..views import leak as leak_view
from ..views import pack as pack_view


def add(hosting: Hosting) -> None:
    @contextmanager
    def clear_errors() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise gr.Error(explanation(error, hosting), print_exception=False) from None

    def pack(text: str, capacity: int = 2048, strategy: str = "optimal", row: int = 1) -> dict[str, Any]:
        """Pack examples, given as plain text, JSON or JSON Lines. Returns the waste, the plan, and one row in full."""
        with clear_errors():
            return pack_view.whole_result(
                row_of(settings := _settings(text, capacity, strategy, row), hosting), settings.job
            )

    def leak(text: str, capacity: int = 2048, strategy: str = "optimal", row: int = 1) -> dict[str, Any]:
        """Run one packed row in five ways. Returns each token's divergence from its example alone."""
        with clear_errors():
            return leak_view.result(_settings(text, capacity, strategy, row), hosting)

    def check(checkpoint: str = "", recipes: str = "") -> dict[str, Any]:
        """Check recipes, named with commas between them, on a checkpoint. By default all, on the app's model."""
        with clear_errors():
            names = tuple(recipes.replace(",", " ").split()) or tuple(RECIPES)
            return last(detector.reports_of(detector.Options(model=checkpoint, recipes=names), hosting, [])).to_dict()

    for function, section in ((pack, pack_view.SECTION), (leak, leak_view.SECTION), (check, detector.SECTION)):
        gr.api(function, api_name=function.__name__, concurrency_id=section.name, concurrency_limit=section.at_once)


def _settings(text: str, capacity: int, strategy: str, row: int) -> Settings:
    """A program does not read notes, so an example that is too long is an error here."""
    return Settings(text=text or "", capacity=capacity, strategy=strategy, row=row, overflow="error")
