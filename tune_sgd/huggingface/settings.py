"""The transformers runner's settings. They import neither transformers nor torch."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tune_sgd.runners.framework.settings import FrameworkSettings, advice_for
from tune_sgd.settings.checks import check_flag, function_of
from tune_sgd.settings.declaration import borrowed, setting
from tune_sgd.settings.groups import TrainingSettings


@dataclass(frozen=True)
class TransformersSettings(FrameworkSettings):
    """What `tune_sgd.huggingface.as_trainable` takes."""

    runner = "tune_sgd.huggingface.runner:TransformersRunner"
    keyword_hint = "Give training's arguments to TrainingArguments, in trainer_creator. "
    advice = advice_for("Trainer subclass", "a folder from tempfile.mkdtemp()")

    trainer_creator: Callable[[dict[str, Any]], Any] | None = setting(
        None, function_of("config"), code=True, required=True
    )
    """``f(config)``: a ``transformers.Trainer``, or an instance of a subclass."""
    _: KW_ONLY
    checkpoint_frozen: bool = borrowed(TrainingSettings, "checkpoint_frozen")
    shard_validation: bool | None = setting(
        None, check_flag, shown="if your code calls ``all_reduce``"
    )
    """Whether evaluation code of your own gets only this rank's part of each batch."""
