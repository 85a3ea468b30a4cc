"""Holds the user's model in eval mode for a while, and puts everything back."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from captum_graph._engine.binding import IMMUTABLE
from captum_graph._engine.snapshot import Snapshot
from captum_graph._engine.training_aids import parallelised
from captum_graph.masking.indexing import visible_indexing

# Modules and the global generator are shared, so two threads take turns.
_TURN = threading.RLock()
_TORCHS_OWN = frozenset(vars(nn.Module()))
_ON_CUDNN = (nn.RNNBase, nn.Conv1d, nn.Conv2d)


def reachable_modules(value: Any, depth: int = 4) -> list[nn.Module]:
    """The modules that a callable is, belongs to, or names."""
    if isinstance(value, nn.Module):
        return [value]
    held: list[Any] = []
    if inspect.ismethod(value):
        held = [value.__self__]
    elif isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        held = [value.__globals__.get(name) for name in value.__code__.co_names]
        held += value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable is not bound yet.
                held.append(cell.cell_contents)
    elif isinstance(value, (list, tuple, dict)):
        parts = value.values() if isinstance(value, dict) else value
        held = [part for part in parts if isinstance(part, nn.Module)]
    elif callable(value) and not inspect.isclass(value):
        held = list(getattr(value, "__dict__", {}).values())
    return [module for part in held if depth for module in reachable_modules(part, depth - 1)]


class Guard:
    """The modules that are being explained, and what they were like before."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._overrides: Callable[[nn.Module], dict[str, Any]] = lambda module: {}
        self._saved: dict[int, tuple[bool, dict[str, Any], dict[str, Any]]] = {}
        self.snapshot = Snapshot()
        self._caches: list[tuple[dict, dict]] = []
        self._thread: int | None = None
        self._cudnn = torch.backends.cudnn.enabled

    def adopt(self, model: Any) -> None:
        for root in reachable_modules(model):
            if id(root) in self._saved:
                continue
            new = [module for module in root.modules() if id(module) not in self._saved]
            for module in new:
                state = (module.training, dict(vars(module)), dict(module._buffers.items()))
                self._saved[id(module)] = state
            self.modules += new
            self._caches += [
                (value, dict(value))
                for module in new
                for name, value in vars(module).items()
                if type(value) is dict and name not in _TORCHS_OWN
            ]
            self.snapshot.add(new)
            for module in new:
                if (inner := parallelised(module)) is not None:
                    vars(module)["forward"] = inner
            # cuDNN has no backward pass for an RNN in eval mode, and rounds to TF32 unasked.
            if any(isinstance(module, _ON_CUDNN) for module in new):
                torch.backends.cudnn.enabled = False
            if any(module.training for module in new):
                if any(_switches_by_itself(type(module)) for module in new):
                    self.protect(parameters=True)
                root.eval()
            self._override(new)

    def protect(self, parameters: bool) -> None:
        """Also undo writes into buffers, and perhaps parameters, which costs a copy of each."""
        self.snapshot.buffers = True
        self.snapshot.parameters |= parameters
        self.snapshot.add(self.modules)

    def tensors(self) -> list[Tensor]:
        """The modules' parameters and buffers, except lazy ones that have no values yet."""
        tables = [table for m in self.modules for table in (m._parameters, m._buffers) if table]
        absent = (type(None), nn.UninitializedParameter, nn.UninitializedBuffer)
        return [t for table in tables for t in table.values() if not isinstance(t, absent)]

    def settings(self, modules: list[nn.Module]) -> list[Any]:
        """The numbers, strings and switches that the user left on the modules."""
        return [
            value
            for module in modules
            for name, value in self._saved[id(module)][1].items()
            if type(value) in IMMUTABLE and name != "training"
        ]

    def override_with(self, overrides: Callable[[nn.Module], dict[str, Any]]) -> None:
        """Set the attributes that a backend asks for, on adopted modules and those to come."""
        self._overrides = overrides
        self._override(self.modules)

    def _override(self, modules: list[nn.Module]) -> None:
        for module in modules:
            for name, value in self._overrides(module).items():
                setattr(module, name, value)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Adopt any module that this thread calls, however it was hidden."""
        outer, self._thread = self._thread, threading.get_ident()
        try:
            yield
        finally:
            self._thread = outer

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if id(module) not in self._saved and self._thread == threading.get_ident():
            self.adopt(module)

    def _restore(self) -> None:
        if self._cudnn != torch.backends.cudnn.enabled:
            torch.backends.cudnn.enabled = self._cudnn
        for module in self.modules:
            training, attributes, buffers = self._saved[id(module)]
            state = vars(module)
            state.update(attributes)
            for name in state.keys() - attributes.keys() if len(state) > len(attributes) else ():
                del state[name]
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
            if len(module._buffers) > len(buffers):  # They were made of our graphs.
                for name in module._buffers.keys() - buffers.keys():
                    del module._buffers[name]
            if module.training != training:  # TorchScript keeps it elsewhere.
                module.training = training
        for cache, entries in reversed(self._caches):
            _restore_cache(cache, entries)
        self.snapshot.restore()


def _switches_by_itself(kind: type[nn.Module]) -> bool:
    """Whether ``eval()`` may do more than set a flag, as a LoRA layer merges its weights."""
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


def _restore_cache(cache: dict, entries: dict) -> None:
    """Else the model would go on with what it made of our graphs. Its counters may stay."""
    for key in cache.keys() - entries.keys():
        if type(cache[key]) not in IMMUTABLE:
            del cache[key]
    for key, value in entries.items():
        if key not in cache or type(cache[key]) not in IMMUTABLE:
            cache[key] = value


@contextmanager
def guarded(gradients: bool) -> Iterator[Guard]:
    """On any exit, adopted modules and the global generators are as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with _TURN, ExitStack() as stack:
        guard = Guard()
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(gradients))
        stack.enter_context(visible_indexing())
        # Else every step of a fit would see the first step's weights.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(guard._restore)
        stack.enter_context(register_module_forward_pre_hook(guard._before_forward))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield guard


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For training: gradients are on, and the global generators start from ``seed`` for a while."""
    with guarded(gradients=True):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield
