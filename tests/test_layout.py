"""The shape of the source: imports point one way, and public names explain themselves."""

import ast
import dataclasses
import graphlib
import importlib.util
import inspect
from pathlib import Path

import pytest

import ulens_fast

ROOT = Path(__file__).parents[1]
# Each imports only from those before it. The package's own __init__ gathers the public names.
LAYERS = [
    *("_native", "triton_kernels", "extras", "limits", "client", "langchain"),
    *("files", "ops", "core", "models", "fitting", "engines"),
    *("evaluation", "view", "__init__", "cli", "__main__"),
]
CONVENIENCES = {
    "ulens_fast.core.grounding": {"fit"},
    "ulens_fast.core.space": {"fit_blocks", "from_lens", "read"},
    "ulens_fast.core.trace": {"spans", "to_dict", "from_dict", "to_html", "plot"},
    "ulens_fast.core.tracer": {"__init__"},
}


def imports(source, module, package):
    """Yields the module behind every import, however late, with the function that holds it."""

    def walk(node, function):
        if isinstance(node, ast.Import):
            yield from ((alias.name, function) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for whole in (f"{base}.{alias.name}" for alias in node.names):
                path = ROOT / whole.replace(".", "/")
                yield whole if path.is_dir() or path.with_suffix(".py").exists() else base, function
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            # The first names the same modules for type checkers, and nothing is above the second.
            if module in ("ulens_fast", "ulens_fast.cli"):
                return
            yield importlib.util.resolve_name(ast.literal_eval(node.args[0]), package), function
        for child in ast.iter_child_nodes(node):
            yield from walk(child, node.name if isinstance(node, ast.FunctionDef) else function)

    for target, function in walk(ast.parse(source), None):
        if function not in CONVENIENCES.get(module, ()):
            yield target


def graph_of(folder):
    graph = {}
    for path in (ROOT / folder).rglob("*.py"):
        *package, name = path.relative_to(ROOT).with_suffix("").parts
        module = ".".join(package if name == "__init__" else [*package, name])
        found = imports(path.read_text("utf-8"), module, ".".join(package))
        graph[module] = {target for target in found if target.partition(".")[0] == folder}
    return graph


def upward(graph):
    def layer(module):
        return LAYERS.index([*module.split("."), "__init__"][1])

    return [(a, b) for a, targets in graph.items() for b in targets if layer(b) > layer(a)]


def test_imports_point_one_way_and_make_no_cycle():
    graph = graph_of("ulens_fast")
    assert "ulens_fast.core.reader" in graph["ulens_fast.engines.hf.model"]
    assert upward(graph) == []
    graphlib.TopologicalSorter(graph).prepare()
    engines = [(a, b) for a in graph for b in graph[a] if ".engines." in a and ".engines." in b]
    assert all(b.split(".")[2] in (a.split(".")[2], "parts") for a, b in engines)


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n from ..view import page",
        "if TYPE_CHECKING:\n from ..models.anatomy import Anatomy",
        "class A:\n def f(self):\n  import ulens_fast.cli",
        "def f():\n importlib.import_module('ulens_fast.engines')",
    ],
)
def test_a_late_import_is_seen(source):
    module = "ulens_fast.core.trace"
    assert upward({module: set(imports(source, module, "ulens_fast.core"))})


def test_tests_share_helpers_through_support_alone():
    shared = {target for targets in graph_of("tests").values() for target in targets}
    assert {target.split(".")[1] for target in shared} == {"support"}


@pytest.mark.parametrize("package", [ulens_fast, ulens_fast.evaluation], ids=lambda p: p.__name__)
def test_help_explains_every_public_name(package):
    for thing in (getattr(package, name) for name in package.__all__):
        assert thing.__doc__, thing
        if inspect.isclass(thing):
            fields = (
                [f.name for f in dataclasses.fields(thing)]
                if "__dataclass_fields__" in vars(thing)
                else []
            )
            for name in (name for name in {*vars(thing), *fields} if not name.startswith("_")):
                member = None if name in fields else getattr(thing, name)
                assert f"{name}: " in thing.__doc__ or (member and member.__doc__), (thing, name)
