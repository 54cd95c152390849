"""Imports run one way, with no module exempt, and `import nnx` loads no more than it needs."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# A module may import those of its own level and of lower ones.
LEVELS = [
    ("nnx.arrays", "nnx.errors", "nnx.signals", "nnx.version"),
    ("nnx.backend", "nnx.validate"),
    ("nnx.kernels", "nnx.compiler"),
    ("nnx_numpy", "nnx_cupy"),
    ("nnx.layers", "nnx.losses", "nnx.optim"),
    ("nnx.runtime",),
    ("nnx.data",),
    ("nnx.training", "nnx.inference"),
    ("nnx.checkpoint", "nnx.export"),
    ("nnx.model",),
    ("nnx.check", "nnx.steps"),
    ("nnx",),
    ("nnx.sklearn", "nnx.__main__"),
]


def module_name(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("backends", "__init__"))


FILES = {module_name(x): x for part in ("nnx", "backends") for x in (ROOT / part).rglob("*.py")}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}


def imported_names(module):
    """The full name of all that a module imports, inside functions and for type checks too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = (name for name in imported_names(module) if name.startswith("nnx"))
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def level(module):
    part = ".".join(module.split(".")[: 1 if module.startswith("nnx_") else 2])
    (number,) = (number for number, parts in enumerate(LEVELS) if part in parts)
    return number


@pytest.mark.parametrize("module", FILES)
def test_a_module_imports_nothing_from_a_higher_level(module):
    assert {name for name in own_imports(module) if level(name) > level(module)} == set()


def test_no_modules_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: own_imports(module) for module in FILES}).prepare()


def test_no_module_imports_a_private_name_of_another():
    names = {name for module in FILES for name in imported_names(module) if name.startswith("nnx")}
    assert {name for name in names if "._" in name} == set()


def test_few_modules_lie_loose():
    assert len([x for x in (ROOT / "nnx").glob("*.py") if not x.name.startswith("__")]) <= 7


def test_only_backends_import_device_libraries():
    devices = ("llvmlite", "cupy", "torch", "jax", "nnx_numpy", "nnx_cupy")
    core = (module for module in FILES if within(module, ["nnx"]))
    assert {name for x in core for name in imported_names(x) if within(name, devices)} == set()


def test_importing_nnx_loads_only_numpy():
    script = (
        "import sys, numpy; before = set(sys.modules); import nnx;"
        "print(*{m.partition('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    loaded = {name for name in run.stdout.split() if "cython" not in name}
    assert loaded - {"numpy"} == {"nnx"}, run.stderr
