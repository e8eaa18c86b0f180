"""The package's structure: layers, import cycles and the public interface."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lsscov

SOURCE = Path(__file__).parents[1] / "src/lsscov"
LAYERS = [
    ["_typing"],
    ["_kernels"],
    ["exceptions"],
    ["_utils"],
    ["data"],
    ["io"],
    ["models", "dropins"],
    ["covariance"],
    ["mocks", "angular"],
    ["inference"],
    ["plot", "serialization"],
    ["integrations"],
    ["cli"],
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}
MODULES = {
    path.relative_to(SOURCE).with_suffix("").parts: ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
    if not path.name.startswith("__")
}


def list_imports(module):
    """Yield what `module` imports from the package, also in functions and for type checking."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                yield base if base in MODULES else (*base, alias.name)


def test_imports_go_down_the_layers():
    for module in MODULES:
        for target in list_imports(module):
            if target[0] not in (module[0], "__version__"):
                assert LAYER_INDEX[target[0]] < LAYER_INDEX[module[0]], f"{module} imports {target}"


def test_imports_have_no_cycle():
    graph = {module: set(list_imports(module)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(MODULES)


@pytest.mark.parametrize("name", lsscov.__all__)
def test_public_docstrings_list_every_argument(name):
    member = getattr(lsscov, name)
    if inspect.isclass(member) and issubclass(member, Exception):
        assert issubclass(member, ValueError)
        return
    assert_documented(member)
    methods = inspect.getmembers(member, callable) if inspect.isclass(member) else []
    for method_name, method in methods:
        if not method_name.startswith("_"):
            assert_documented(method)


def assert_documented(function):
    docstring = inspect.getdoc(function)
    assert docstring, function
    entries = " ".join(re.findall(r"^([*\w][*\w, ]*?)(?: :.*)?$", docstring, re.MULTILINE))
    arguments = set(inspect.signature(function).parameters) - {"self", "args", "kwargs", "options"}
    assert arguments <= set(re.findall(r"\w+", entries)), function
    assert not arguments or re.search(r"(Parameters|Attributes)\n-----", docstring), function


def test_import_and_help_load_no_heavy_library():
    script = """
import contextlib, sys
from lsscov.cli.main import main
with contextlib.suppress(SystemExit):
    main()
assert not {"numpy", "scipy", "matplotlib", "rich"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True)
    assert result.returncode == 0, result.stderr
