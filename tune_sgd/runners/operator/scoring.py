"""Readying the default operator for a trained model that it has not trained itself."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator import default_loss
from tune_sgd.runners.operator.operator import TrainingOperator


class _TakingWholeBatches(nn.Module):
    """Composer's models take a batch as one argument, target and all."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Any = None, **named: Any) -> Any:
        return self.model(named or (inputs, None))


def creators(model: Any, data: Any, loss: Any) -> dict[str, Any]:
    """The settings of a trainer that only scores `model` on `data`."""
    if not isinstance(model, nn.Module):
        raise SettingsError("The creator returns several models. Use best_trainer or best_model.")
    if hasattr(model, "eval_forward"):
        model = _TakingWholeBatches(model)
    data = TensorDataset(data) if isinstance(data, torch.Tensor) else data
    if isinstance(data, tuple):
        raise SettingsError("The data is a tuple. Wrap inputs and targets in a TensorDataset.")
    settings = {"model_creator": lambda config: model, "data_creator": lambda config: data}
    if loss is None:
        return settings
    return settings | {"loss_creator": loss if isinstance(loss, type) else lambda config: loss}


def choose_loss(operator: TrainingOperator) -> str | None:
    """For a call without a loss. Returns a true name for the one in use, or None to hide it."""
    batch = operator._tune_sgd.example_batch()
    target = default_loss.target_of(batch)
    if isinstance(batch, Mapping):
        # A model that is given the target, as those of transformers are, works out its own loss.
        parameters = inspect.signature(operator.model.forward).parameters.values()
        key = next((key for key, value in batch.items() if value is target), None)
        if any(each.name == key or each.kind is each.VAR_KEYWORD for each in parameters):
            return "test_loss"
    is_class = isinstance(target, torch.Tensor) and not target.is_floating_point()
    operator.criterion = nn.CrossEntropyLoss() if is_class else nn.MSELoss()
    return None if is_class else "test_mse"


def refuse_to_guess_target(operator: TrainingOperator) -> None:
    """Only the training data could show whether a batch's last item is an optional input."""

    def refuse() -> None:
        raise SettingsError(
            "The last item of a batch may be a target, or an optional input of the model. Give "
            "each sample as a dict of the model's keywords, or give the inputs alone."
        )

    operator._tune_sgd.example_batch = refuse
