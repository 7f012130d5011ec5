import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

HEAVY_LIBRARIES = {"accelerate", "datasets", "gradio", "huggingface_hub", "timm", "torchvision"}


def build_import_graph():
    """Maps each module of fdnn to those that it imports anywhere, function bodies included."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "fdnn").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = ".".join(path.parent.relative_to(ROOT).parts)
                base = resolve_name("." * node.level + (node.module or ""), package)
                imported |= {name if (name := f"{base}.{alias.name}") in paths else base for alias in node.names}
        graph[module] = imported & paths.keys()
    return graph


def test_import_graph_has_no_cycle():
    graph = build_import_graph()
    assert "fdnn.backends" in graph["fdnn.pipeline"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


@pytest.mark.parametrize("package", ["io", "models", "face"])
def test_low_level_packages_import_only_downward(package):
    graph = build_import_graph()
    imported = {name for module in graph if module.split(".")[1:2] == [package] for name in graph[module]}
    assert {name.split(".")[1] for name in imported} <= {package, "errors", "io", "models", "version"}


def test_import_does_not_load_heavy_libraries():
    program = "import sys, fdnn.pipeline, fdnn.cli.commands; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not HEAVY_LIBRARIES & set(result.stdout.split())
