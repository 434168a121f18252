"""Serving the page and its assets."""

from importlib.resources import files

import gradio as gr
import transformers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from .. import ASSETS
from ..checkpoints import holding
from ..server.hosting import QUEUE, Hosting
from ..server.request_limits import RequestLimits
from .events import build

_FILES = StaticFiles(directory=ASSETS)
# To Gradio each request is a session, in which it keeps the request's text and result. The app never reads them again.
_SESSIONS = 8


async def _asset(request: Request) -> Response:
    """A route, because a mounted folder is not found behind a proxy that strips the root path."""
    response = await _FILES.get_response(request.path_params["path"], request.scope)
    response.headers["cache-control"] = "no-cache"  # or after an update a browser might mix old and new scripts
    return response


def serve(hosting: Hosting) -> None:
    transformers.logging.disable_progress_bar()
    page = build(hosting).queue(max_size=QUEUE, api_open=False)
    holding.preload(hosting)
    plotly = str(files("plotly") / "package_data" / "plotly.min.js")
    routes = [Route("/lab/plotly.js", lambda _: FileResponse(plotly)), Route("/lab/{path:path}", _asset)]
    # Gradio serves these itself. A theme's usual fonts would come from Google.
    sans, mono = (gr.themes.LocalFont(name, weights=(400, 700)) for name in ("IBM Plex Sans", "IBM Plex Mono"))
    styles = "".join(path.read_text(encoding="utf-8") for path in sorted(ASSETS.glob("styles/*.css")))
    page.launch(
        share=hosting.share,  # if it is left out, Gradio opens a link by itself on Colab, Kaggle and SageMaker
        theme=gr.themes.Base(primary_hue="indigo", neutral_hue="slate", font=[sans], font_mono=[mono]),
        head=f"<style>{styles}</style>",  # `css` would rewrite the selectors, and break those in media queries
        favicon_path=str(ASSETS / "icon.svg"),
        footer_links=["api"],
        max_file_size=hosting.checkpoint_bytes,
        state_session_capacity=_SESSIONS,
        app_kwargs={"routes": routes, "middleware": [Middleware(RequestLimits, hosting=hosting)]},
        ssr_mode=False,  # its Node proxy would not pass our routes on
        run_history=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )
