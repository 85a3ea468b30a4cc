"""The optimiser loop behind every ``fit`` and pretraining, on one process or several."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributed, nn

from captum_graph._progress import progress
from captum_graph.errors import InputError, UnsupportedModelError


class _Objective(nn.Module):
    """DistributedDataParallel needs the loss to come out of a module's ``forward``."""

    def __init__(self, network: nn.Module, loss: Callable[[float], Tensor]) -> None:
        super().__init__()
        self.network, self.forward = network, loss


def join_ranks() -> int:
    """This process's rank. The group is started from torchrun's variables if there is none."""
    if not distributed.is_initialized():
        if "RANK" not in os.environ:
            raise InputError("distributed=True needs a process group: start the script by torchrun")
        distributed.init_process_group()
    return distributed.get_rank()


def adam(parameters: Sequence[Tensor], lr: float, weight_decay: float = 0.0) -> torch.optim.Adam:
    fused = torch.__version__ >= "2.4"  # Before, there was no such kernel for the CPU.
    return torch.optim.Adam(parameters, lr=lr, weight_decay=weight_decay, fused=fused)


def minimise(
    network: nn.Module,
    loss: Callable[[float], Tensor],
    steps: int,
    lr: float,
    show_progress: bool | None,
    *,
    weight_decay: float = 0.0,
    across_ranks: bool = False,
) -> None:
    """Adam steps on ``loss(progress)``, where progress runs from 0 to 1.

    The rate warms up over the first twentieth, and falls to 0 over the second half.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = adam(parameters, lr, weight_decay)
    if across_ranks:
        loss = nn.parallel.DistributedDataParallel(
            _Objective(network, loss), find_unused_parameters=True
        )
    with progress(steps, "step", show_progress) as bar:
        for step in range(steps):
            done = step / steps
            optimiser.param_groups[0]["lr"] = lr * min(1, 2 * (1 - done), 0.1 + 20 * done)
            optimiser.zero_grad()
            # Naming the inputs keeps gradients off a model that is being explained.
            loss(done).backward(inputs=parameters)
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimiser.step()
            bar.update()
    optimiser.zero_grad()
    if not all(parameter.isfinite().all() for parameter in parameters):
        raise UnsupportedModelError(
            "training met NaN or infinity in the model's output or gradient. Look for a "
            "square root, a norm or a division at 0 in the model"
        )
