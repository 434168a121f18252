import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def listed(name):
    lines = (ROOT / name).read_text().splitlines()
    return {r.name: r for line in lines if re.match(r"\w", line) for r in [Requirement(line)]}


def test_requirements_agree_with_pyproject_and_the_pins_satisfy_them():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = {requirement.name: requirement for requirement in map(Requirement, declared)}
    on_a_space, pins = listed("requirements.txt"), listed("constraints.txt")
    assert on_a_space.keys() == ranges.keys() and on_a_space | {"torch": ranges["torch"]} == ranges
    assert all(next(iter(pins[name].specifier)).version in wanted.specifier for name, wanted in ranges.items())
    assert "2.8.0" in ranges["torch"].specifier and "5.17.0" in ranges["transformers"].specifier


def test_a_space_gets_a_torch_that_zero_gpu_supports():
    released = ["2.7.1", "2.8.0", "2.9.0", "2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.16.0"]
    assert [*listed("requirements.txt")["torch"].specifier.filter(released)] == ["2.8.0", "2.9.1", "2.10.0", "2.11.0"]


def test_the_app_serves_gradios_client_as_it_is_published():
    """After a change of its version in package.json, copy the file again."""
    published = ROOT / "node_modules/@gradio/client/dist/browser.js"
    assert (ROOT / "assets/vendor/gradio-client.js").read_bytes() == published.read_bytes()
