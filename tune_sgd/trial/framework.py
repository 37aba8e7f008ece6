"""`FrameworkTrainable`: the base of Lightning's and transformers' trainables."""

from pathlib import Path
from typing import Any, Self

from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.sources import SettingsSource, resolve
from tune_sgd.trial.function import FunctionTrainable
from tune_sgd.utils.files import CHECKPOINT_FILE


class FrameworkTrainable(FunctionTrainable):
    """A trainable whose checkpoints also open with its framework's own loader."""

    _stored_name = None

    @classmethod
    def _with_settings(cls, keywords: dict[str, Any]) -> type[Self]:
        group = cls._settings_class
        source = SettingsSource.from_keywords(group, keywords)
        if any(each.required and not keywords[k] for k, each in declarations(group).items()):
            resolve(group, source, default_seed=0)  # Raises that it is missing.
        return cls._bind(source)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Writes checkpoint.pt, and the framework's files beside it. Tune calls it."""
        super().save_checkpoint(checkpoint_dir)
        self._live_session().export(Path(checkpoint_dir, CHECKPOINT_FILE))
