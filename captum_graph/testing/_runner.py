"""Runs the checks on an explainer, all at once or as pytest cases."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from captum_graph._engine.tasks import check_choice, check_positive
from captum_graph.backend import PACKAGES, Backend, backend_called
from captum_graph.errors import InputError
from captum_graph.testing import _checks
from captum_graph.testing._candidate import Candidate, Factory, NotApplicable, describe

CHECKS = {check.__name__: check for check in _checks.ALL}
"""The checks, by the names that ``skip`` and ``only`` take."""

Backends = Sequence[str | Backend] | None


def check_attribution(
    factory: Factory,
    *,
    backends: Backends = None,
    skip: Collection[str] = (),
    only: Collection[str] | None = None,
    max_examples: int = 10,
) -> list[str]:
    """Check an explainer, and return the names of the checks that applied to it.

    Args:
        factory: From a model to an object with our ``attribute``. The models are
            :class:`ProbeModel` and the like, with three outputs, or one for ``task="binary"``. An
            explainer that raises ``NotFittedError`` is fitted here.
        backends: Names or :class:`Backend` objects. The default is those that are installed.
        skip: Checks to leave out, and ``only`` the only ones to run. A check is also left out if
            the explainer raises ``NotImplementedError``.
        max_examples: The random graphs per check and backend. They are the same in every run.

    Raises:
        AssertionError: Naming the first check that fails, and the smallest input on which it does.

    Example:
        >>> from captum_graph.attr import Saliency
        >>> check_attribution(Saliency, backends=["pyg"], only=["determinism", "completeness"])
        ['determinism']
    """
    candidate, applied = _candidate(factory, backends, max_examples), []
    for name in _names(skip, only):
        reasons = [_run(name, candidate, backend) for backend in candidate.backends]
        applied += [name] if None in reasons else []
    return applied


def parametrize_with_checks(
    factories: Sequence[Factory] | Mapping[str, Factory],
    *,
    backends: Backends = None,
    skip: Collection[str] = (),
    only: Collection[str] | None = None,
    max_examples: int = 10,
) -> Any:
    """A pytest decorator with a case per explainer, check and backend. A dict names the explainers.

    The options are those of :func:`check_attribution`.

    Example:
        >>> from captum_graph.attr import Occlusion, Saliency
        >>> @parametrize_with_checks([Occlusion, Saliency])
        ... def test_explainers(factory, check):
        ...     check(factory)
    """
    import pytest

    def check(name: str, candidate: Candidate, backend: Backend, factory: Factory) -> None:
        if factory is not candidate.factory:
            candidate = Candidate(factory, candidate.backends, max_examples)
        if (reason := _run(name, candidate, backend)) is not None:
            pytest.skip(reason)

    named = (
        factories.items() if isinstance(factories, Mapping) else ((_name(f), f) for f in factories)
    )
    cases = []
    for label, factory in named:
        candidate = _candidate(factory, backends, max_examples)
        cases += [
            pytest.param(
                factory, partial(check, name, candidate, b), id=f"{label}-{name}-{_name(b)}"
            )
            for name in _names(skip, only)
            for b in candidate.backends
        ]
    return pytest.mark.parametrize(("factory", "check"), cases)


def _name(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    return getattr(value, "__name__", type(value).__name__)


def _candidate(factory: Factory, backends: Backends, max_examples: int) -> Candidate:
    check_positive("max_examples", max_examples)
    if not callable(factory):
        raise InputError(
            "pass a function from a model to an explainer, or a class, not an instance"
        )
    if backends is None:
        backends = [name for name, package in PACKAGES.items() if find_spec(package)]
    backends = [backends] if isinstance(backends, (str, Backend)) else backends
    if not backends:
        raise InputError("there is no backend to check on: install the pyg or the dgl extra")
    return Candidate(factory, list(map(backend_called, backends)), max_examples)


def _names(skip: Collection[str], only: Collection[str] | None) -> list[str]:
    skip, only = (
        [n] if isinstance(n, str) else n for n in (skip, CHECKS if only is None else only)
    )
    for name in (*skip, *only):
        check_choice("a check's name", name, tuple(CHECKS))
    return [name for name in CHECKS if name in only and name not in skip]


def _run(name: str, candidate: Candidate, backend: Backend) -> str | None:
    """Why the check does not apply, or ``None`` if it passed."""
    try:
        with torch.random.fork_rng(devices=[]):
            CHECKS[name](candidate, backend)
    except (NotApplicable, NotImplementedError) as reason:
        return str(reason) or "not implemented"
    except Exception as error:
        raise AssertionError(
            f"{name} failed on {_name(backend)}. {CHECKS[name].__doc__}\n{describe(error)}"
        ) from error.__cause__ or error
    return None
