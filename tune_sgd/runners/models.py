"""The models that no runner can train."""

import itertools

from torch import nn

from tune_sgd.training.user_code import mistake


def refuse_lazy_layers(model: nn.Module, before: str = "your creator returns") -> None:
    if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        raise mistake(
            "The model has lazy layers whose shapes are unknown. Call it once on a sample batch "
            f"before {before}."
        )
