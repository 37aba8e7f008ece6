"""A Composer run's checkpoint. On a restore, the current config decides the hyperparameters."""

import copy
import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tune_sgd.checkpoint.encoding import decode, encode, split_config
from tune_sgd.checkpoint.weights import check_weights
from tune_sgd.errors import CheckpointError
from tune_sgd.mosaic.quiet_import import composer

Event = composer.Event


class RestoreCallback(composer.Callback):
    """Loads a checkpoint at the point where Composer would, and keeps what a later load needs."""

    def __init__(self, config: Mapping[str, Any], saved: Mapping[str, Any] | None) -> None:
        self._config, self._omitted = split_config(config)
        self._saved = saved
        #: For Trainer to take once its loaders have reached the saved position.
        self.rng_state: Any = None
        #: How often the schedulers have stepped, and the time that they saw the last time.
        self._steps = 0
        self._stepped_at: Any = None

    def run_event(self, event: Any, state: Any, logger: Any) -> None:
        if event == Event.AFTER_LOAD and self._saved is not None:
            self._load(self._saved, state, logger)
            self._saved = None
        elif event in (Event.BATCH_END, Event.EPOCH_END):
            steps = state.schedulers[0].last_epoch if state.schedulers else 0
            if steps != self._steps:
                self._steps = steps
                self._stepped_at = state.previous_timestamp.state_dict()

    def save(self, state: Any, wanted: bool) -> tuple[Any, torch.Tensor] | None:
        """Collective. The model's weights, and all the rest as bytes."""
        content = state.state_dict()
        rng_state = composer.utils.reproducibility.get_rng_state()
        if not wanted:
            return None
        weights = encode(content.pop("model"), "The model's state_dict()")
        # A pickle, as in Composer's own files: callbacks and algorithms may keep any object.
        rest = io.BytesIO()
        torch.save((content, rng_state, self._steps, self._stepped_at), rest)
        return weights, torch.frombuffer(rest.getbuffer(), dtype=torch.uint8)

    def _load(self, saved: Mapping[str, Any], state: Any, logger: Any) -> None:
        check_weights([state.model], saved["models"])
        rest = io.BytesIO(saved["composer"].numpy().tobytes())
        loaded = torch.load(rest, "cpu", weights_only=False)
        content, self.rng_state, self._steps, self._stepped_at = loaded
        (optimizer,) = state.optimizers
        if type(optimizer).__qualname__ not in content["optimizers"]:
            raise CheckpointError(
                f"it was trained by {', '.join(content['optimizers'])}, but this run uses "
                f"{type(optimizer).__name__}"
            )
        unchanged = self._config == saved["config"] and not self._omitted
        built = [
            copy.deepcopy({name: value for name, value in group.items() if name != "params"})
            for group in optimizer.param_groups
        ]
        # Composer files schedulers by class, so two of one class would share a state.
        if not unchanged or len(state.schedulers) > 1:
            content.pop("schedulers", None)
        content["model"] = decode(saved["models"][0])
        state.load_state_dict(content, logger, strict=True)
        if not unchanged or len(state.schedulers) > 1:
            for group, options in zip(optimizer.param_groups, built, strict=True):
                group.update(options)
            self._replay_schedulers(state)

    def _replay_schedulers(self, state: Any) -> None:
        """torch's schedulers count their steps, and Composer's read the time."""
        if self._stepped_at is None:
            return
        now = state.timestamp
        state.timestamp = composer.Timestamp()
        state.timestamp.load_state_dict(self._stepped_at)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self._steps):
                for scheduler in state.schedulers:
                    scheduler.step()
        state.timestamp = now
