"""The base of explainers that are fitted once, and then score any example in one pass."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.guard import reachable_modules, seeded
from captum_graph._engine.inputs import Inputs
from captum_graph._engine.job import Job, open_job
from captum_graph._engine.request import Request
from captum_graph._engine.runner import Level
from captum_graph._engine.tasks import Targets, Task, check_choice, check_positive
from captum_graph._learning import storage
from captum_graph._learning.course import Course, shuffled
from captum_graph._learning.networks import Sizes
from captum_graph._learning.views import View, Viewer
from captum_graph._training import join_ranks
from captum_graph.attr._base import GraphAttribution, WrtArgument
from captum_graph.errors import InputError, NotFittedError

ExplainerLevel = Literal["graph", "node", "link"]
Self = TypeVar("Self", bound="LearnedAttribution")


class LearnedAttribution(GraphAttribution):
    """Subclasses build a network, train it, and score views with it.

    Args:
        settings: The constructor's keywords, which ``save`` keeps.
    """

    additive = False
    single_pass = True
    attributable = ("edges",)

    explains_encoder: ClassVar[bool] = False
    """Whether the model returns embeddings, not predictions."""

    def __init__(
        self, model: Callable[..., Any], layer: nn.Module | None, settings: dict[str, Any]
    ) -> None:
        shared = ("task", "probabilities", "masking", "undirected")
        super().__init__(model, **{name: settings[name] for name in shared if name in settings})
        check_choice("level", settings["level"], ("graph", "node", "link"))
        for name in ("steps", "batch_size", "width"):
            check_positive(name, settings[name])
        check_positive("lr", settings["lr"], float)
        self.settings, self.layer = settings, layer
        self.level: ExplainerLevel = settings["level"]
        self.network: Any = None
        self._sizes: Sizes | None = None
        self._fingerprint: set[str] = set()
        self._verified_stamp: Any = None

    @staticmethod
    def _keywords(arguments: dict[str, Any]) -> dict[str, Any]:
        """The settings among a constructor's ``locals()``."""
        others = ("self", "__class__", "model", "encoder", "layer")
        return {name: value for name, value in arguments.items() if name not in others}

    def _build(self, sizes: Sizes) -> nn.Module:
        raise NotImplementedError

    def _train(self, network: Any, course: Course, viewer: Viewer) -> None:
        raise NotImplementedError

    @property
    def _layers_read(self) -> int:
        """How many of the last message-passing layers give the embeddings, without ``layer=``."""
        return 4

    @property
    def _model_level(self) -> Level:
        """An encoder gives a row per node even when links are explained."""
        return "node" if self.explains_encoder and self.level == "link" else self.level

    def _viewer(self, job: Job) -> Viewer:
        return Viewer.of(job, self.layer, self._layers_read, self.explains_encoder)

    def _fit(self: Self, request: Request, distributed: bool, target: Any = None) -> Self:
        if request.level != "graph":
            self._check_level(request)
        # Each rank draws other examples and other noise.
        with seeded(self.settings["seed"] + (join_ranks() if distributed else 0)):
            inputs = Inputs(shuffled(request.inputs), ordered=False)
            with open_job(self._subject, replace(request, inputs=inputs), self._model_level) as job:
                if job is None:
                    raise InputError("fit needs at least one graph")
                viewer, targets = self._viewer(job), Targets(self.task, target)
                steps, batch_size = self.settings["steps"], self.settings["batch_size"]
                course = Course(
                    job, viewer, self.level == "link", steps, batch_size, targets, distributed
                )
                sizes = Sizes.of(course.batches[0][0], self.task)
                with torch.device("cpu"):  # So that all devices start from the same weights.
                    network = self._build(sizes)
                network.to(job.sample.device, job.profile.training_dtype)
                self._train(network, course, viewer)
                job.routes.check()
                self.network, self._sizes = network.requires_grad_(False), sizes
                self._verified_stamp = job.profile.stamp
                self._fingerprint = storage.fingerprint(job.weights)
        return self

    def _attribute_views(
        self,
        score: Callable[[View, Viewer], Tensor],
        request: Request,
        target: Any,
        wrt: WrtArgument,
        task: Task | None = None,
        rows: int | None = None,
    ) -> Any:
        self._check_fitted()
        self._check_level(request)

        def explain(chunk: Chunk) -> Tensor:
            job = chunk.job
            if job.viewer is None:
                if self._verified_stamp != job.profile.stamp:
                    self._check_model(job.weights)
                    self._verified_stamp = job.profile.stamp
                device, dtype = job.sample.device, job.profile.training_dtype
                weight = next(self.network.parameters())
                if (weight.device, weight.dtype) != (device, dtype):
                    self.network.to(device, dtype)
            view = self._viewer(job)(chunk)
            if Sizes.of(view, self.task) != self._sizes:
                raise InputError(
                    f"{self.get_name()} was fitted on embeddings of {self._sizes}, but these have "
                    f"{Sizes.of(view, self.task)}: pass the same layer= and the same kind of graph"
                )
            return score(view, job.viewer)

        return self._attribute(explain, request, target, wrt, task, self._model_level, rows)

    def _check_fitted(self) -> None:
        if self.network is None:
            raise NotFittedError(f"call fit() on this {self.get_name()} first, or load() one")

    def _check_level(self, request: Request) -> None:
        if request.level != self.level:
            needs = {"graph": "neither index= nor links=", "node": "index=", "link": "links="}
            raise InputError(
                f'this {self.get_name()} has level="{self.level}", so it takes '
                f'{needs[self.level]}; for this call, make one with level="{request.level}"'
            )

    def _check_model(self, weights: list[Tensor]) -> None:
        if not self._fingerprint <= storage.fingerprint(weights):
            raise InputError(
                f"this {self.get_name()} was fitted on another model or encoder: the weights "
                "differ. Pass the one that it was fitted on, or fit again"
            )

    def save(self, path: str | os.PathLike) -> None:
        """Write the fitted explainer. The file holds no graphs, and none of the model."""
        self._check_fitted()
        header = {
            "explainer": self._saved_name(),
            "settings": self.settings,
            "sizes": self._sizes,
            "fingerprint": sorted(self._fingerprint),
            "layer": None if self.layer is None else _signature(self.layer, self.forward_func),
        }
        storage.write(path, self.network.state_dict(), header)

    @classmethod
    def _saved_name(cls) -> str:
        return next(c.__name__ for c in cls.__mro__ if c.__module__.startswith(__package__))

    @classmethod
    def _load(
        cls: type[Self], path: str | os.PathLike, model: Callable[..., Any], layer: nn.Module | None
    ) -> Self:
        tensors, header = storage.read(path)
        if header.get("explainer") != cls._saved_name():
            raise InputError(f"{path} holds a {header.get('explainer')}, not a {cls._saved_name()}")
        modules = _all_modules(model)
        try:
            explainer = cls(model, **header["settings"])
            explainer._sizes, explainer._fingerprint = (
                Sizes(*header["sizes"]),
                set(header["fingerprint"]),
            )
            with torch.device("meta"):
                explainer.network = explainer._build(explainer._sizes)
            explainer.network.load_state_dict(tensors, assign=True)
            signature = header["layer"]
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise storage.damaged(path, error) from error
        explainer.network.requires_grad_(False)
        if modules:  # Else the model is out of sight, and is checked when it first runs.
            explainer._check_model([t for module in modules for t in _own_tensors(module)])
        if signature is not None:
            layer = layer or next((m for m in modules if _signature(m, model) == signature), None)
            if layer is None:
                raise InputError(f"{path} was fitted with layer=: pass the same layer to load")
        explainer.layer = layer
        return explainer


def _all_modules(model: Any) -> list[nn.Module]:
    return list(dict.fromkeys(m for root in reachable_modules(model) for m in root.modules()))


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _signature(layer: nn.Module, model: Any) -> list[Any]:
    """What finds a layer again: its weights, and its place among modules with the same ones."""

    def weights(module: nn.Module) -> list[str]:
        return sorted(storage.fingerprint(module.parameters()))

    own = weights(layer)
    alike = [module for module in _all_modules(model) if weights(module) == own]
    return [own, alike.index(layer) if layer in alike else None]
