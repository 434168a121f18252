import pytest


@pytest.fixture(autouse=True)
def upload_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("uploads")))
