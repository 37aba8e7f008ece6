"""`as_trainable`: a transformers Trainer as a Tune trainable."""

from collections.abc import Callable
from typing import Any

from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.settings.declaration import function_taking
from tune_sgd.trial.framework import FrameworkTrainable


class TransformersTrainable(FrameworkTrainable):
    """A Tune trainable in which each trial is one `Trainer.train` on a pool of replicas."""

    _settings_class = TransformersSettings


@function_taking(TransformersSettings)
def as_trainable(
    trainer_creator: Callable[[dict[str, Any]], Any] | None = None, **settings: Any
) -> type[TransformersTrainable]:
    """A trainable for `sweep`, `tune.run` or `Tuner` that trains `trainer_creator(config)`.

    `config` holds the trial's hyperparameters. A trial's config can override these settings under
    the key "tune_sgd". docs/transformers.rst describes them.
    """
    return TransformersTrainable._with_settings({"trainer_creator": trainer_creator, **settings})
