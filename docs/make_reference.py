"""Writes docs/reference.md from the docstrings. Run it as `python docs/make_reference.py`."""

import dataclasses
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("reference.md")
PUBLIC = ("nnx", "nnx.check", "nnx.sklearn")

SECTIONS = {
    "Model": ("nnx.model", "nnx.training.history", "nnx.checkpoint", "nnx.steps"),
    "Layers": ("nnx.layers",),
    "Losses and metrics": ("nnx.losses",),
    "Optimizers and schedules": ("nnx.optim",),
    "Callbacks": ("nnx.training",),
    "Serving": ("nnx.inference",),
    "Checks": ("nnx.check",),
    "scikit-learn estimators": ("nnx.sklearn",),
    "Errors": ("nnx.errors",),
    "Other": ("nnx",),
}
"""A name goes under the first heading that lists the start of its module's name."""

SERVING = ("nnx.Predictor", "nnx.Stream", "nnx.export_onnx")
"""These are defined beside `Model`, since they are made from one."""


def public_names() -> dict[str, Any]:
    modules = map(importlib.import_module, PUBLIC)
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in found.items() if name not in PUBLIC}


def call(name: str, function: Any) -> str:
    """How to call `function`, without its annotations, which would hide the defaults."""
    signature = inspect.signature(function)
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    bare = [
        parameter.replace(
            annotation=parameter.empty, default=made.get(parameter.name, parameter.default)
        )
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    return (
        f"```py\n{textwrap.fill(text, 100, subsequent_indent='    ', break_long_words=False)}\n```"
    )


def members(cls: type, public: list[Any]) -> Iterator[tuple[str, Any]]:
    """The documented methods and properties of `cls`, less those shown under a public base."""
    shown = {name for base in cls.__mro__[1:] if base in public for name in dir(base)}
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("nnx") else ():
            if name not in shown and (name == "__call__" or not name.startswith("_")):
                shown.add(name)
                member = getattr(cls, name)
                function = getattr(member, "fget", member)
                ours = inspect.isroutine(function) and function.__module__.startswith("nnx")
                if ours and member.__doc__:
                    yield name, member


def entry(name: str, value: Any, public: list[Any]) -> Iterator[str]:
    yield f"### {name}"
    is_class = inspect.isclass(value)
    if not (is_class and (issubclass(value, Exception) or inspect.isabstract(value))):
        yield call(name, value)
    yield inspect.getdoc(value) or ""
    for short, member in members(value, public) if is_class else ():
        yield f"#### {value.__name__}.{short}"
        if not isinstance(member, property):
            yield call(short, member)
        yield inspect.cleandoc(member.__doc__)


def render() -> str:
    names = public_names()
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name in sorted(names, key=str.lower):
        module = "nnx.inference" if name in SERVING else names[name].__module__
        title = next(title for title, starts in SECTIONS.items() if module.startswith(starts))
        sections[title].append(name)
    sections = {title: found for title, found in sections.items() if found}

    index = ["| Topic | Names |", "|---|---|"]
    for title, found in sections.items():
        links = (f"[{n.rpartition('.')[2]}](#{n.replace('.', '').lower()})" for n in found)
        index.append(f"| {title} | {', '.join(links)} |")
    parts = [
        "# API reference",
        "This page is made from the docstrings by `python docs/make_reference.py`.",
        "\n".join(index),
    ]
    for title, found in sections.items():
        parts.append(f"## {title}")
        parts += (part for name in found for part in entry(name, names[name], [*names.values()]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
