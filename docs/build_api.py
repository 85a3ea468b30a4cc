"""Writes api.md from the docstrings. Run it by ``make api``."""

import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

MODULES = [
    "captum_graph",
    *(
        f"captum_graph.{name}"
        for name in "attr metrics nn viz datasets testing bulk extending".split()
    ),
    "captum_graph.backend",
]

INTRODUCTION = """# API reference

Made from the docstrings by `make api`. The tests run every example. They assume `torch`, a PyG
`dataset` with 13 features per node, its first `graph`, `scores` for its edges, and a two-class
`model` that is an `encoder` followed by a `head`. The arguments that all methods share are in
[Interface](interface.md).
"""


def public(module):
    module = import_module(module)
    members = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in members.items() if callable(value)}


def signature(value):
    """Without annotations, and with only those defaults that print plainly."""
    parameters = [
        p.replace(annotation=p.empty, default=... if " at 0x" in repr(p.default) else p.default)
        for p in inspect.signature(value).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def markdown(docstring):
    def section(match):
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n\n"
        body = re.sub(r"^(\w+):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
        return f"{title}:\n\n{body}\n\n"

    text = re.sub(r":\w+:`~?([^`]+)`", r"`\1`", inspect.cleandoc(docstring or ""))
    text = re.sub(r"(?<!`)``(?!`)", "`", text)
    return re.sub(r"^(\w+):\n((?:    .*\n|\n)+)", section, text + "\n", flags=re.MULTILINE).strip()


def methods(kind):
    """The documented ones that this library defines, inherited or not."""
    for name, member in inspect.getmembers(kind, inspect.isroutine):
        ours = (getattr(member, "__module__", None) or "").startswith("captum_graph")
        if ours and not name.startswith("_") and member.__doc__:
            yield f"**`.{name}{signature(member)}`**\n\n{markdown(member.__doc__)}"


def entry(name, value):
    is_plain = inspect.isclass(value) and (
        inspect.isabstract(value) or issubclass(value, Exception)
    )
    call = "" if is_plain else textwrap.fill(name + signature(value), 96, subsequent_indent="    ")
    parts = [f"### {name}", call and f"```text\n{call}\n```", markdown(value.__doc__)]
    return "\n\n".join(filter(None, [*parts, *(methods(value) if inspect.isclass(value) else ())]))


def page():
    parts = [INTRODUCTION.strip()]
    for module in MODULES:
        parts += [f"## {module}", markdown(import_module(module).__doc__)]
        parts += [entry(name, value) for name, value in public(module).items()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
