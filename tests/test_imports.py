"""Imports run one way in `packing` and in `demos`, also those that are made late or only for types."""

import ast
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from packing import lab

ROOT = Path(__file__).parent.parent


def imports_of_each_module(root, package="packing"):
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / package).rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        home = module if path.name == "__init__.py" else module.rpartition(".")[0]
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), home)
                names = [f"{source}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in files else source for name in names} & files.keys()
    return graph


def by_folder(graph, parent):
    """The imports between the files and folders that lie directly in `parent`."""

    def child(module):
        return module.removeprefix(f"{parent}.").partition(".")[0] if module.startswith(f"{parent}.") else None

    folders = {}
    for module, imported in graph.items():
        if child(module):
            folders.setdefault(child(module), set()).update({child(each) for each in imported} - {child(module), None})
    return folders


@pytest.mark.parametrize("package", ["packing", "demos"])
def test_no_files_and_no_folders_import_each_other_in_a_circle(package):
    graph = imports_of_each_module(ROOT, package)
    TopologicalSorter(graph).prepare()
    TopologicalSorter(by_folder(graph, package)).prepare()
    assert sum(map(len, graph.values())) > len(graph)


def test_no_two_classes_of_the_library_have_one_name():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "packing").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert names and [name for name, uses in names.items() if uses > 1] == []


def test_a_circle_through_an_import_for_types_is_found(tmp_path):
    (tmp_path / "packing").mkdir()
    (tmp_path / "packing/a.py").write_text("from . import b")
    (tmp_path / "packing/b.py").write_text("if TYPE_CHECKING:\n    from .a import A")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_of_each_module(tmp_path)).prepare()


def test_the_app_takes_at_most_40_names_from_the_library_and_all_through_one_interface():
    taken = set()
    for path in (ROOT / "demos").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                taken |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "lab":
                taken.add(f"packing.lab.{node.attr}")
    taken = {name for name in taken if name.partition(".")[0] == "packing"} - {"packing.lab"}
    assert taken == {f"packing.lab.{name}" for name in lab.NAMES} and len(taken) <= 40


def test_only_the_module_for_devices_and_the_kernels_name_cuda():
    files = [path for folder in ("packing", "demos") for path in (ROOT / folder).rglob("*.py")]
    naming = {path.relative_to(ROOT) for path in files if "cuda" in path.read_text().lower()}
    assert {path for path in naming if path.parent.name != "attention"} == {Path("packing/models/devices.py")}
