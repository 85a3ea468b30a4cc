"""Runs any captum_graph method inside PyG's own ``Explainer``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.explain import ExplainerAlgorithm, Explanation, HeteroExplanation
from torch_geometric.explain.config import MaskType, ModelMode, ModelReturnType, ModelTaskLevel

from captum_graph.attr._base import GraphAttribution
from captum_graph.attr._task_agnostic import TaskAgnosticAttribution
from captum_graph.errors import InputError

_TASKS = {
    ModelMode.binary_classification: "binary",
    ModelMode.multiclass_classification: "multiclass",
    ModelMode.regression: "regression",
}


class CaptumGraphAlgorithm(ExplainerAlgorithm):
    """An ``ExplainerAlgorithm`` for PyG. Its masks are the method's scores.

    PyG gives one mask per call, so the scores of several nodes or links are added up.

    Args:
        method: An attribution class, which is made for the model with the ``Explainer``'s task
            and with ``settings``; or an instance, such as a fitted ``PGExplainer`` or ``TAGE``.
        settings: For the class's constructor.
        arguments: For ``attribute``, such as a TAGE's ``head``. On a heterogeneous graph, also
            the ``node_type`` or ``edge_type`` that the model's rows refer to.

    Example:
        >>> algorithm = CaptumGraphAlgorithm(GNNExplainer, {"steps": 50})
        >>> Explainer(model, algorithm, "model", config, edge_mask_type="object")(x, edge_index)
    """

    def __init__(
        self,
        method: type[GraphAttribution] | GraphAttribution,
        settings: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.method, self.settings, self.arguments = method, settings or {}, arguments
        self._made: list[GraphAttribution] = []

    def supports(self) -> bool:
        return set(self._masks().values()) <= set(self.method.attributable)

    def _masks(self) -> dict[str, Any]:
        config, masks = self.explainer_config, {}
        if config.edge_mask_type is not None:
            masks["edge_mask"] = "edges"
        if config.node_mask_type is not None:
            masks["node_mask"] = (
                "nodes" if config.node_mask_type == MaskType.object else "node_features"
            )
        return masks

    def forward(
        self,
        model: nn.Module,
        x: Any,
        edge_index: Any,
        *,
        target: Tensor,
        index: Any = None,
        **kwargs: Any,
    ) -> Any:
        config = self.model_config
        task = {
            "task": _TASKS[config.mode],
            "probabilities": config.return_type == ModelReturnType.probs,
        }
        links = kwargs.pop("edge_label_index", None)
        graph = _graph(x, edge_index, kwargs)
        rows = (
            torch.arange(len(target), device=target.device)
            if index is None
            else torch.as_tensor(index).view(-1)
        )
        call = {"target": None if config.mode == ModelMode.regression else target[rows].view(-1)}
        if config.task_level == ModelTaskLevel.node:
            call["index"] = self._typed("node_type", rows, graph)
        elif config.task_level == ModelTaskLevel.edge:
            pairs = edge_index if links is None else links
            call["links"] = self._typed("edge_type", pairs[:, rows], graph)
        elif call["target"] is not None:
            call["target"] = target.view(-1)
        method = self._for(model, task)
        if isinstance(method, TaskAgnosticAttribution):
            call |= task
        options = {k: v for k, v in self.arguments.items() if k not in ("node_type", "edge_type")}
        masks = self._masks()
        results = method.attribute(graph, wrt=tuple(masks.values()), **call | options)
        explanation = HeteroExplanation() if isinstance(graph, HeteroData) else Explanation()
        for name, scores in zip(masks, results):
            for key, values in scores.items() if isinstance(scores, dict) else [(None, scores)]:
                values = torch.sparse.sum(values, 0).to_dense() if values.is_sparse else values
                if (
                    config.task_level == ModelTaskLevel.graph
                    and "batch" in graph
                    and index is not None
                ):
                    owner = graph.batch if name == "node_mask" else graph.batch[graph.edge_index[0]]
                    values[~torch.isin(owner, rows.to(owner))] = 0
                if name == "node_mask":
                    values = values.view(len(values), -1)
                    if self.explainer_config.node_mask_type == MaskType.common_attributes:
                        values = values.sum(0, keepdim=True)
                (explanation if key is None else explanation[key])[name] = values
        return explanation

    def _typed(self, name: str, targets: Tensor, graph: Any) -> Any:
        if not isinstance(graph, HeteroData):
            return targets
        if name not in self.arguments:
            raise InputError(f"on a heterogeneous graph, tell CaptumGraphAlgorithm the {name}=")
        return self.arguments[name], targets

    def _for(self, model: Callable[..., Any], task: dict[str, Any]) -> Any:
        if not isinstance(self.method, type):
            return self.method
        if not self._made or self._made[0].forward_func is not model:
            self._made = [self.method(model, **task | self.settings)]
        return self._made[0]


def _graph(x: Any, edge_index: Any, fields: dict[str, Any]) -> Any:
    """The call's tensors as one graph, from which the model's parameters are bound by name."""
    if not isinstance(x, dict):
        return Data(x=x, edge_index=edge_index, **fields)
    graph = HeteroData()
    for name, by_type in {"x": x, "edge_index": edge_index, **fields}.items():
        if isinstance(by_type, dict):
            graph.set_value_dict(name.removesuffix("_dict"), by_type)
        else:
            graph[name] = by_type
    return graph
