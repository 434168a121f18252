from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from demos.server.request_limits import RequestLimits
from tests.demos.support import PUBLIC


def test_uploads_stop_when_their_folder_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    client = TestClient(RequestLimits(PlainTextResponse("taken"), PUBLIC))
    assert client.post("/gradio_api/upload", content=b"abc").text == "taken"
    assert client.post("/gradio_api/upload", content=iter([b"abc"])).status_code == 411
    (tmp_path / "hash").mkdir()
    with (tmp_path / "hash/big").open("wb") as file:
        file.truncate(PUBLIC.stored_bytes)  # sparse
    assert client.post("/gradio_api/upload", content=b"abc").status_code == 413
