"""`OperatorRunner`: builds an `OperatorLoop` from the user's creators, and saves and loads it."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from tune_sgd.checkpoint.encoding import decode, has_tags, split_config
from tune_sgd.checkpoint.weights import has_backbone_of
from tune_sgd.data.cache import WarmCache
from tune_sgd.data.creation import Data, cached_data
from tune_sgd.data.loader import ShardedLoader, loader_for, make_loaders
from tune_sgd.data.splitting import Cursor
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import CheckpointError, SettingsError, warn
from tune_sgd.runners.base import Runner
from tune_sgd.runners.creators import build_components
from tune_sgd.runners.operator.loop import OperatorLoop
from tune_sgd.runners.operator.loss_weights import LossWeights
from tune_sgd.runners.operator.operator import (
    OperatorContext,
    TrainingOperator,
    inference_models,
    overridden_hooks,
)
from tune_sgd.runners.operator.prediction import Predictions
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.runners.operator.state import OperatorState
from tune_sgd.runners.operator.virtual_ranks import VirtualRanks
from tune_sgd.settings.checks import check_virtual_workers
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.batch_statistics import BatchStatistics
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.strategies.sync_batch_norm import SyncBatchNorms
from tune_sgd.training.batch_cursor import smallest_batch
from tune_sgd.training.results import ResultBuilder
from tune_sgd.training.state import FIELDS
from tune_sgd.training.switches import forget_compiled_code
from tune_sgd.utils import dtensors
from tune_sgd.utils.seeding import derive_seed, seed_all
from tune_sgd.utils.serialization import Serialized


class OperatorRunner(Runner[OperatorSettings]):
    """Serves both `PyTorchTrainer`, which calls its `loop`, and the trials of creators."""

    checkpoint_fields = FIELDS
    #: Set from `set_up` to `tear_down`, as is `strategy`.
    loop: OperatorLoop

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._cache = WarmCache()
        self._data: Data | None = None
        #: The open pass of a `predict` that has further chunks.
        self._predictions: Predictions | None = None

    def set_up(self, spec: RunSpec[OperatorSettings], state: dict[str, Any] | None) -> None:
        code = spec.load_code()
        self._spec = spec
        self._data = cached_data(self._cache, spec, code, self.comm)
        self.loop = self._build(code, spec.seed if state is None else state["seed"])
        self.strategy = self.loop.state.strategy
        if state is not None:
            _load(self.loop, state, bool(spec.trial.id))

    def iterate(self) -> dict[str, Any]:
        settings = self._spec.settings
        return self.loop.iterate(settings.steps_per_iteration, settings.validation_steps)

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        state = self.loop.state.state_dict(wanted, self.loop.operator.state_dict())
        inference = self._inference_weights(wanted)
        if state is None:
            return None
        if inference:
            state["model_attributes"] = []
        models = inference_models(self.loop.operator)
        scored = self.loop.state.scored.instead_of(models, inference or state["models"])
        return state | {"inference": scored or inference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If loading fails, the run stays as it was."""
        loop = self.loop
        # The seed may have shaped more than the weights, and the user's code cannot be undone.
        has_state = "load_state_dict" in overridden_hooks(type(loop.operator))
        in_place = (
            state["seed"] == loop.state.seed and not has_state and loop.state.can_load_in_place
        )
        # A weight that the checkpoint leaves out may have been trained since. Not `and`: under
        # FSDP the check is collective.
        in_place &= has_backbone_of(loop.operator.models, state["models"])
        if not all(self.comm.gather(in_place)):
            forget_compiled_code()
            code = self._spec.load_code()
            if self._data is not None and self._data.additions:
                # The run may have changed them.
                self._data = cached_data(self._cache, self._spec, code, self.comm)
            loop = self._build(code, state["seed"])
        _load(loop, state, bool(self._spec.trial.id))
        if loop is not self.loop:
            self.detach()
            self.loop = loop
            self.strategy = loop.state.strategy
            # The old run is full of cycles, and would keep a second copy of the model.
            gc.collect()

    def tear_down(self) -> None:
        super().tear_down()
        self._data = None
        vars(self).pop("loop", None)

    def detach(self) -> None:
        super().detach()
        self._predictions = None
        if self.strategy is not None:
            # Loader subprocesses are forks, with copies of the group's sockets.
            for loader in filter(None, (self.loop.train_loader, self.loop.validation_loader)):
                loader.stop_subprocesses()

    def attach(self, comm: Communicator) -> None:
        super().attach(comm)
        if self.strategy is not None:
            for loader in filter(None, (self.loop.train_loader, self.loop.validation_loader)):
                loader.attach(self.strategy.comm)

    def progress(self) -> tuple[int, int | None] | None:
        steps = None if self.strategy is None else self.loop.steps
        return None if steps is None else (steps.batches, steps.length)

    def depends_on_ranks(self) -> str | None:
        draws = "a step that draws random numbers" if self.loop.state.draws else None
        return super().depends_on_ranks() or draws

    def largest_part(self) -> int | None:
        """The most samples that are forwarded at once. None unless the default hooks do that."""
        own = overridden_hooks(type(self.loop.operator)) - {"predict_batch", "inference_model"}
        batch_size = self.loop.train_loader.batch_size
        if own or not batch_size:
            return None
        settings = self._spec.settings
        part = math.ceil(batch_size / (settings.virtual_workers or self.comm.size))
        return min(part, settings.micro_batch_size or part)

    def is_loss_known(self) -> bool:
        return self.loop.operator._tune_sgd.weights.is_loss_known

    def update_scheduler(self, metric: float | None) -> None:
        schedule = self.loop.state.schedule
        if not schedule.schedulers or schedule.frequency != "manual":
            raise SettingsError(
                "update_scheduler needs a scheduler_creator and scheduler_step_freq='manual', but "
                f"there are {len(schedule.schedulers)} schedulers and scheduler_step_freq="
                f"{schedule.frequency!r}."
            )
        schedule.tick("manual", metric)

    def evaluate(self, data: Serialized, info: Mapping[str, Any]) -> dict[str, Any]:
        return self.loop.evaluate(self._loader_for(data, "test"), info)

    def predict(self, data: Serialized, cursor: Cursor, most_bytes: int) -> bytes:
        """The `Chunk` from `cursor` on, pickled. After a recovery it opens the data again."""
        predictions = self._predictions
        self._predictions = None
        if predictions is None or predictions.cursor != cursor:
            loader = self._loader_for(data, "prediction")
            predictions = Predictions(self.loop.operator, loader, cursor)
        with self.loop.state.strategy.buffers.kept():
            chunk = predictions.next_chunk(most_bytes)
        self._predictions = None if chunk.cursor is None else predictions
        return data.dumps(chunk)

    def call_with_operator(self, function: Serialized) -> bytes:
        result = function.load()(self.loop.operator)
        self.loop.state.strategy.comm.idle()
        return function.dumps(result)

    def model_recipe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """On rank 0, a checkpoint's fields for the models, and the config that built them."""
        state = self.loop.state
        wanted = self.comm.rank == 0
        assert self._data is not None
        takes_part = wanted or state.strategy.is_sharded
        fields = {"models": state.strategy.model_states(takes_part), "seed": state.seed}
        fields["changed_buffers"] = state.strategy.buffers.changed()
        fields["inference"] = self._inference_weights(takes_part)
        if state.strategy.is_sharded:
            fields = dtensors.gathered(fields, wanted)
        return fields, self._data.add_to(self._spec.load_config(), copied=True) if wanted else {}

    def _inference_weights(self, wanted: bool) -> list[dict[str, Any]]:
        """The weights of `inference_model`, or none if that is the trained model."""
        models = inference_models(self.loop.operator)
        trained = self.loop.operator.models
        is_own = wanted and models != trained
        return self.loop.state.strategy.states_of_copies(models, trained) if is_own else []

    def _loader_for(self, data: Serialized, role: str) -> ShardedLoader:
        options = self._spec.load_code().get("dataloader_config", {})
        batch_size = self.loop.train_loader.batch_size
        settings = dataclasses.replace(self._spec.settings, batch_size=batch_size)
        comm = self.loop.state.strategy.comm
        return loader_for(data.load(), role, settings, options, comm, settings.virtual_workers)

    def _build(self, code: Mapping[str, Any], seed: int) -> OperatorLoop:
        assert self._data is not None
        settings = self._spec.settings
        is_kept = settings.data_keys is not None
        config = self._data.add_to(self._spec.load_config(), copied=is_kept)
        given_config = split_config(config)
        operator_class = code.get("training_operator_cls", TrainingOperator)
        overridden = overridden_hooks(operator_class)
        user_steps = bool({"train_batch", "train_epoch"} & overridden)

        check_virtual_workers(virtual := settings.virtual_workers, self.comm.size)
        seed_all(seed)
        components = build_components(
            code, config, self.comm, settings, self.timeline, user_steps, settings.checkpoint_frozen
        )
        results = ResultBuilder(self._spec.trial, self.comm.rank)
        state = OperatorState(components.strategy, given_config, seed, results)
        state.schedulers += components.schedulers
        strategy = state.strategy
        state.statistics = BatchStatistics(strategy, lambda value: strategy.comm.gather(value))
        criterion = components.criterion
        comm = state.strategy.comm
        for model in state.strategy.models if is_kept else ():
            self._cache.unshare(model)
        least = smallest_batch(state.strategy.models)
        options = code.get("dataloader_config", {})
        train, validation = make_loaders(self._data, settings, options, comm, seed, least, virtual)
        for loader in filter(None, (train, validation)):
            loader.check_growth(settings.max_workers, settings.num_workers)
        state.data.note(filter(None, (train, validation)), comm, self._spec.trial)
        is_synced = settings.sync_batch_norm and strategy.buffers.has_batch_norm
        if virtual and (is_synced or SyncBatchNorms(strategy.models)):
            raise SettingsError(
                "SyncBatchNorm needs all ranks' parts of a batch at once, but virtual_workers runs "
                "them in turn. Use BatchNorm without sync_batch_norm, or leave out virtual_workers."
            )

        operator: TrainingOperator = operator_class()
        weights = LossWeights(operator, state, overridden, settings.micro_batch_size)
        operator._tune_sgd = OperatorContext(state, weights)
        operator.config = config
        operator.criterion = weights.fallback_criterion if criterion is None else criterion
        seed_all(derive_seed("setup", seed))
        operator.setup(config)
        results.worst = operator.worst
        if user_steps:
            accumulates = bool(weights.micro_batch_size or virtual)
            state.strategy.watch_user_steps(operator_class.__name__, accumulates)

        state.finish_building(settings.scheduler_step_freq, operator.criterion, operator)
        if virtual:
            state.virtual = VirtualRanks(train.virtual_ranks, virtual, state.strategy.buffers)
        if comm.rank == 0 and not user_steps:
            _warn_of_untrained_loss(operator)
        if state.schedule.follows("validation") and validation is None:
            raise SettingsError(
                "The scheduler steps after each validation, but there is no validation data. "
                "Return (train, validation) from data_creator, or change scheduler_step_freq."
            )
        return OperatorLoop(operator, train, validation, settings)


def _warn_of_untrained_loss(operator: TrainingOperator) -> None:
    parameters = (
        operator.criterion.named_parameters() if isinstance(operator.criterion, nn.Module) else ()
    )
    known: set[Any] = {p for model in operator.models for p in model.parameters()}
    known.update(p for optimizer in operator.optimizers for p in parameters_of(optimizer))
    if names := [name for name, p in parameters if p.requires_grad and p not in known]:
        warn(
            f"The loss's parameter {names[0]} is in no optimizer, so it is not trained. Freeze it, "
            "or have optimizer_creator build the loss and return (criterion, optimizer)."
        )


def _load(loop: OperatorLoop, state: Mapping[str, Any], is_trial: bool) -> None:
    name = type(loop.operator).__name__

    def load_operator() -> None:
        try:
            # Only the new operator's own state can show a class that the user wrote.
            needs_types = any(
                has_tags(state["operator"], kind) for kind in ("subclass", "namedtuple")
            )
            like = None
            with contextlib.suppress(AttributeError):  # Its state may begin with training.
                like = loop.operator.state_dict() if needs_types else None
            loop.operator.load_state_dict(decode(state["operator"], like))
        except Exception as error:
            raise CheckpointError(f"{name}.load_state_dict raised {error!r}") from error

    has_state = "load_state_dict" in overridden_hooks(type(loop.operator))
    if state["operator"] and not has_state:
        raise CheckpointError(
            f"it holds an operator's state, but {name} has no load_state_dict to take it. Use the "
            "operator that saved it, or add that method"
        )
    per_rank = loop.train_loader.per_rank
    loop.state.load_state_dict(state, per_rank, load_operator if has_state else None)
    loop.train_loader.close_epoch()
    loop.state.scored.end()
    # Tune may save a restored trial before it has trained.
    if is_trial and state.get("inference") and loop.watch_scored_weights():
        loop.state.scored.load(state["inference"])
