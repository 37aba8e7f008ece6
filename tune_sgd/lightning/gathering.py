"""`Gathering`: `self.all_gather`, with each sample once and the gradient of one process."""

import functools
from typing import Any

import torch

from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.hooks import own_code
from tune_sgd.strategies.differentiable import gather_rows
from tune_sgd.training.own_collectives import names_under
from tune_sgd.training.user_code import mistake

_TRAINING_HOOKS = ("training_step", "on_train_batch_end", "on_train_epoch_end")
VALIDATION_HOOKS = (
    *("validation_step", "on_validation_batch_end"),
    *("on_validation_epoch_end", "on_validation_end"),
)


class Gathering:
    """No batch is padded, so parts that differ in length are joined as one rank's."""

    def __init__(self, fit: Fit[LightningSettings], trainer: Any) -> None:
        self._fit = fit
        self._trainer = trainer
        self._names_in = functools.cache(self._read_names)

    def alone(self, tensor: torch.Tensor) -> torch.Tensor:
        """Code that asks for the world size expects no added dimension where that is 1."""
        return tensor if "world_size" in self._names_in(self._fit.is_evaluating) else tensor[None]

    def of_all_ranks(self, tensor: torch.Tensor, sync_grads: bool) -> torch.Tensor:
        """Collective."""
        fit = self._fit
        has_graph = sync_grads and tensor.requires_grad and torch.is_grad_enabled()
        own = None if fit.gradients.is_repeat(tensor, fit.batch) else tuple(tensor.shape)
        ranks = fit.comm.at("all_gather()").gather((own, has_graph))
        shapes = [shape for shape, _ in ranks]
        self._check(shapes)
        is_even = len(set(shapes) - {None}) == 1
        lengths = [0 if shape is None else 1 if is_even else shape[0] for shape in shapes]
        rows = (tensor[None] if is_even else tensor)[: lengths[fit.comm.rank]]
        if any(graph for _, graph in ranks):
            fit.gradients.has_gathered = True
            # Every rank must take part in the backward pass.
            rows = rows if has_graph else rows.detach().requires_grad_()
            joined = gather_rows(rows, lengths, fit.strategy)
        else:
            joined = torch.cat(fit.comm.gather(rows.detach().cpu().clone())).to(rows.device)
        return joined if is_even else joined[None]

    def _check(self, shapes: list[Any]) -> None:
        if len(set(shapes)) == 1:
            return
        names = self._names_in(self._fit.is_evaluating)
        # Such code takes its own rows to begin at its rank times their number.
        counts_on_rank = not self._fit.is_evaluating and names & {"global_rank", "get_rank"}
        rows = {(len(shape), shape[1:]) for shape in shapes if shape is not None}
        if counts_on_rank or len(rows) > 1:
            raise mistake(
                f"all_gather needs one shape here, but the ranks have {shapes}: no batch is "
                "padded. Pad the tensor, or give the loader drop_last=True and a size that the "
                "workers divide."
            )

    def _read_names(self, is_evaluating: bool) -> set[str]:
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]
        return names_under(own_code(owners, VALIDATION_HOOKS if is_evaluating else _TRAINING_HOOKS))
