"""A second device without a GPU: tensors on ``meta``, whose values are kept on the side.

As on a GPU, a call fails if it mixes them with the CPU's tensors, or hands them to NumPy.
"""

from contextlib import contextmanager
from copy import copy, deepcopy
from unittest.mock import patch

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from captum_graph._replay.product import _Matrix

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
COPIES, INDEXING = ("_to_copy", "copy_"), ("index", "index_put", "index_put_", "_index_put_impl_")


def moved(value, device="cuda"):
    """A copy of a model, a graph or a list of them."""
    if isinstance(value, list):
        return [moved(each, device) for each in value]
    return (deepcopy if isinstance(value, torch.nn.Module) else copy)(value).to(device)


def is_there(value):
    return isinstance(value, Tensor) and value.device == DEVICE


def on_host(tensor):
    if not is_there(tensor):
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().values, *layout)


def sent(tensor):
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=DEVICE)
    storage.values = tensor.untyped_storage()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=DEVICE).set_(storage, *layout)


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there, wanted = any(map(is_there, given)), kwargs.get("device")
        if there and name == "to":  # Another mode calls it, and it only may be a view.
            with self:
                return func.decompose(*args, **kwargs)
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if is_view or not (there or wanted == DEVICE):
            return func(*args, **kwargs)
        together = [args[0], *args[2:3]] if name in INDEXING else () if name in COPIES else given
        if there and any(not is_there(each) and each.dim() > 0 for each in together):
            pytest.fail(f"{func} got tensors on two devices")  # No `except Exception` hides it.
        hosted = {id(each): on_host(each) for each in given}
        args, kwargs = tree_map_only(Tensor, lambda each: hosted[id(each)], (args, kwargs))
        result = func(*args, **kwargs | ({"device": CPU} if wanted else {}))
        originals = {id(hosted[id(each)]): each for each in given}
        if wanted == CPU:
            return result
        return tree_map_only(
            Tensor, lambda t: originals[id(t)] if id(t) in originals else sent(t), result
        )


class Literals(TorchFunctionMode):
    """Torch drops the values of a tensor that is made on ``meta`` from Python's numbers."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "new_tensor" and is_there(args[0]):
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(DEVICE)
        if name in ("tensor", "as_tensor") and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        if name == "sparse_coo_tensor":  # It has no storage to keep values by, so it stays here.
            return func(*tree_map_only(Tensor, Tensor.cpu, args), **kwargs | {"device": CPU})
        if name in ("__getitem__", "__setitem__") and type(args[1]) is list:
            args = (
                args[0],
                torch.tensor(args[1], dtype=None if args[1] else torch.long),
                *args[2:],
            )
        return func(*args, **kwargs)


@contextmanager
def second_device():
    def sample(matrix, left, right):  # Sparse tensors have no storage to keep values by.
        return (left[matrix.row] * right[matrix.column]).sum(1)

    with (
        patch.object(_Matrix, "sample", sample),
        patch("torch.optim.adam._device_dtype_check_for_fused"),
        patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: True),
        patch.object(torch.UntypedStorage, "data_ptr", lambda storage: storage._cdata),
        Kernels(),
        Literals(),
    ):
        yield DEVICE
