"""Imports run one way, and `import nnx` loads no more than it needs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BASE = ("nnx.arrays", "nnx.errors")
MATHS = (*BASE, "nnx.validate", "nnx.kernels")

# The parts of nnx that each part may import. Whatever is not listed sits on top of them all.
MAY_IMPORT = {
    "nnx/arrays.py": (),
    "nnx/errors.py": (),
    "nnx/validate.py": BASE,
    "nnx/backend.py": BASE,
    "nnx/kernels": MATHS,
    "nnx/compiler": (*BASE, "nnx.backend", "nnx.compiler", "nnx.kernels.primitives"),
    "nnx/layers": (*MATHS, "nnx.layers"),
    "nnx/optim": (*MATHS, "nnx.optim"),
    "nnx/losses.py": MATHS,
    "nnx/network.py": (*MATHS, "nnx.layers", "nnx.backend", "nnx.compiler", "nnx.runtime"),
    "nnx/step.py": (*MATHS, "nnx.layers", "nnx.optim", "nnx.losses", "nnx.metrics", "nnx.network"),
    "backends/nnx_numpy": (*BASE, "nnx.backend", "nnx.compiler", "nnx.signals", "nnx_numpy"),
    "backends/nnx_cupy": (*BASE, "nnx.backend", "nnx.compiler", "nnx.kernels", "nnx_cupy"),
}


def imports_of(part):
    """The full name of everything that a file or a folder imports, inside functions too."""
    files = [ROOT / part] if part.endswith(".py") else list((ROOT / part).rglob("*.py"))
    assert (ROOT / part).exists()
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_lies_below_it(part):
    own = {name for name in imports_of(part) if name.startswith("nnx")}
    assert {name for name in own if not within(name, MAY_IMPORT[part])} == set()


def test_only_backends_import_device_libraries():
    devices = ("llvmlite", "cupy", "torch", "jax", "nnx_numpy", "nnx_cupy")
    assert {name for name in imports_of("nnx") if within(name, devices)} == set()


def test_importing_nnx_loads_only_numpy():
    script = (
        "import sys, numpy; before = set(sys.modules); import nnx;"
        "print(*{m.partition('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    loaded = {name for name in run.stdout.split() if "cython" not in name}
    assert loaded - {"numpy"} == {"nnx"}, run.stderr
