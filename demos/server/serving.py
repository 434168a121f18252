"""Serving the page and its assets."""

from importlib.resources import files

import gradio as gr
import transformers
from starlette.middleware import Middleware
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from .. import ASSETS
from ..checkpoints import holding
from ..ui.page import build
from .hosting import QUEUE, Hosting
from .request_limits import RequestLimits

_FONTS = {
    "font": ["Inter", "ui-sans-serif", "system-ui", "sans-serif"],
    "font_mono": ["ui-monospace", "Menlo", "Consolas", "DejaVu Sans Mono", "monospace"],
}

_COLOURS = {  # Gradio's own are too faint to read
    "block_info_text_color": "*neutral_500",
    "block_title_text_color": "*neutral_800",
    "button_primary_background_fill": "*primary_600",
    "input_placeholder_color": "*neutral_500",
    "input_placeholder_color_dark": "*neutral_400",
    "block_radius": "10px",
}


def serve(hosting: Hosting) -> None:
    transformers.logging.disable_progress_bar()
    page = build(hosting).queue(max_size=QUEUE, api_open=False)
    holding.preload(hosting)
    plotly = str(files("plotly") / "package_data" / "plotly.min.js")
    routes = [Route("/lab/plotly.js", lambda _: FileResponse(plotly)), Mount("/lab", StaticFiles(directory=ASSETS))]
    fonts = {name: [gr.themes.Font(family) for family in families] for name, families in _FONTS.items()}
    styles = "".join(path.read_text(encoding="utf-8") for path in sorted(ASSETS.glob("styles/*.css")))
    page.launch(
        theme=gr.themes.Base(primary_hue="indigo", neutral_hue="slate", **fonts).set(**_COLOURS),
        head=f"<style>{styles}</style>",  # `css` would rewrite the selectors, and break those in media queries
        favicon_path=str(ASSETS / "icon.svg"),
        footer_links=["api"],
        max_file_size=hosting.checkpoint_bytes,
        state_session_capacity=1000,
        app_kwargs={"routes": routes, "middleware": [Middleware(RequestLimits, hosting=hosting)]},
        ssr_mode=False,  # its Node proxy would not pass our routes on
        **dict.fromkeys(("run_history", "enable_monitoring", "mcp_server", "pwa"), False),
    )
