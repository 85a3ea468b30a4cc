"""Weights the sums, means, extremes and softmaxes that a reduce function takes over its mail."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_graph._replay.rowwise import POINTWISE
from captum_graph._replay.tape import leaves
from captum_graph.errors import UnsupportedModelError
from captum_graph.masking import EdgeMasks
from captum_graph_dgl.kernels import REDUCTIONS

_REDUCTIONS = REDUCTIONS | {"amax": "amax", "amin": "amin", "prod": "prod"}
_HARMLESS = ("__get__", "new_", "_like")
_BLIND = (Tensor.dim, Tensor.device.__get__, Tensor.dtype.__get__)  # type: ignore[attr-defined]
_ALONG_ONE_DIMENSION = frozenset([*_REDUCTIONS, "cat", "softmax", "squeeze", "unsqueeze"])


class Weighting(TorchFunctionMode):
    """For a mailbox of ``[nodes, neighbours]``, whose edges have these ``ids``."""

    def __init__(self, masks: EdgeMasks, ids: Tensor, mail: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.masks, self.ids = masks, ids
        self.per_edge = {id(value): value for value in mail.values()}

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        operands = leaves((args, kwargs))
        if not any(id(value) in self.per_edge for value in operands):
            return func(*args, **kwargs)
        dim = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
        self._allow(func, operands, dim, kwargs)
        result = func(*args, **kwargs)
        if (
            isinstance(dim, int)
            and isinstance(operands[0], Tensor)
            and dim % operands[0].dim() == 1
        ):
            if name in _REDUCTIONS:
                return self._reduce(operands[0], name, result)
            if name == "softmax":
                result = self.masks.softmax(*self._flat(operands[0])).view(result.shape)
        for part in result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor) and part.shape[:2] == self.ids.shape:
                self.per_edge[id(part)] = part
            elif isinstance(part, (Tensor, tuple)) and not any(word in name for word in _HARMLESS):
                raise UnsupportedModelError(
                    f"the model's reduce function combines neighbours with {name}(), which a mask "
                    "cannot weight. Use a method that deletes edges for real (Occlusion, "
                    "ShapleyValues, SubgraphX, LinearTAGE)"
                )
        return result

    def _allow(self, func: Callable, operands: list[Any], dim: Any, kwargs: dict) -> None:
        """Raise if this call on the mail must not be made."""

    def _flat(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        """The messages, each one's node and id, and the number of nodes."""
        nodes, degree = self.ids.shape
        owner = torch.arange(nodes, device=values.device).repeat_interleave(degree)
        return values.flatten(0, 1), owner, self.ids.flatten(), nodes

    def _reduce(self, values: Tensor, name: str, plain: Any) -> Any:
        reduced = self.masks.reduce(*self._flat(values), _REDUCTIONS[name])
        if isinstance(plain, tuple):
            return type(plain)((reduced.view(len(reduced), *plain[0].shape[1:]), plain[1]))
        return reduced.view(len(reduced), *plain.shape[1:])


class EdgeByEdge(Weighting):
    """For a mailbox of ``[edges, 1]``, which stands for those of all the nodes.

    Attributes:
        followed: Whether the function did nothing by which it could tell the difference.
    """

    def __init__(
        self, masks: EdgeMasks, ids: Tensor, mail: Mapping[str, Tensor], owner: Tensor, size: int
    ) -> None:
        super().__init__(masks, ids[:, None], mail)
        self._bins, self.followed = (owner, ids, size), True

    def _allow(self, func: Callable, operands: list[Any], dim: Any, kwargs: dict) -> None:
        if not self._is_edge_by_edge(func, operands, dim) or kwargs.get("inplace"):
            self.followed = False
            raise NotImplementedError(func.__name__)

    def _is_edge_by_edge(self, func: Callable, operands: list[Any], dim: Any) -> bool:
        name, tensors = func.__name__, [each for each in operands if isinstance(each, Tensor)]
        mail = [each for each in tensors if id(each) in self.per_edge]
        rank, only_mail = mail[0].dim(), len(mail) == len(tensors)
        if func in _BLIND or name in ("clone", "dropout"):
            return True
        if name == "linear":
            return rank > 2 and len(mail) == 1 and mail[0] is tensors[0]
        if name in _ALONG_ONE_DIMENSION and isinstance(dim, int):
            least = 1 if name == "softmax" or name in _REDUCTIONS else 2
            return only_mail and dim % (rank + (name == "unsqueeze")) >= least
        # Anything else may vary by channel, but not by node or neighbour.
        others = [each for each in tensors if id(each) not in self.per_edge]
        by_channel = all(
            t.dim() <= rank and t.shape[: max(t.dim() + 2 - rank, 0)].numel() == 1 for t in others
        )
        return name in POINTWISE and by_channel and all(each.dim() == rank for each in mail)

    def _flat(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        return values, *self._bins

    def _reduce(self, values: Tensor, name: str, plain: Any) -> Any:
        reduced = super()._reduce(values, name, plain)
        # Which neighbour won is unknown, so a function that asks fails.
        return type(plain)((reduced[0], None)) if isinstance(plain, tuple) else reduced
