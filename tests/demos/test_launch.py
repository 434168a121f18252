"""The real launch, with a mock in place of Gradio's tunnel."""

import os

import gradio as gr
import pytest

from demos import launch
from demos.page import serving
from tests.harness.serving import free_port

NOTEBOOKS = {"Colab": "colab_check", "Kaggle and SageMaker": "is_hosted_notebook"}


@pytest.fixture
def started(monkeypatch):
    """Starts the app and stops it. Gives whether a tunnel was opened, and whether the app was in public mode."""
    tunnels, hostings = [], []

    def open_tunnel(local_port, **_):
        tunnels.append(local_port)
        return f"http://127.0.0.1:{local_port}"

    def build(hosting):
        hostings.append(hosting)
        with gr.Blocks(analytics_enabled=False) as page:
            return page

    def start(*arguments):
        launch.main(arguments)
        return bool(tunnels), hostings[0].public

    monkeypatch.setattr(os, "environ", {**os.environ, "GRADIO_SERVER_PORT": str(free_port())})
    monkeypatch.setattr(gr.networking, "setup_tunnel", open_tunnel)
    monkeypatch.setattr(gr.Blocks, "block_thread", gr.Blocks.close)
    monkeypatch.setattr(serving, "build", build)
    monkeypatch.setattr(serving.holding, "preload", lambda _: None)
    return start


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_a_hosted_notebook_gets_no_link_that_nobody_asked_for(started, monkeypatch, notebook):
    monkeypatch.setattr(gr.utils, NOTEBOOKS[notebook], lambda: True)
    assert started() == (False, False)


@pytest.mark.parametrize(("arguments", "variables"), [(["--share"], {}), ([], {"GRADIO_SHARE": "True"})])
def test_a_link_that_was_asked_for_leads_to_public_mode(started, arguments, variables):
    os.environ.update(variables)
    assert started(*arguments) == (True, True)


def test_public_mode_alone_opens_no_link(started):
    assert started("--public") == (False, True)
