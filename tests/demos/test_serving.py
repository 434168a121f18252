import gradio as gr
from gradio.state_holder import StateHolder

from demos.page import serving
from tests.demos.support import LOCAL


def test_the_server_does_not_hoard_the_text_and_results_of_past_requests(monkeypatch):
    sessions = StateHolder()

    def launch(page, state_session_capacity, **_):
        page.state_session_capacity = state_session_capacity
        sessions.set_blocks(page)

    monkeypatch.setattr(gr.Blocks, "launch", launch)
    monkeypatch.setattr(serving.holding, "preload", lambda _: None)
    serving.serve(LOCAL)
    for request in range(100):
        sessions[str(request)]
    assert 0 < len(sessions.session_data) <= 10
