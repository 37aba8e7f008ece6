"""`StepwiseRunner`: makes one update for each call, on a batch that the driver may send."""

import copy
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tune_sgd.checkpoint.encoding import split_config
from tune_sgd.data.batches import count_samples, slice_batch, to_device
from tune_sgd.data.position import Position
from tune_sgd.data.splitting import BatchSplitter
from tune_sgd.errors import CheckpointError, SettingsError
from tune_sgd.runners.base import Runner
from tune_sgd.runners.creators import build_components
from tune_sgd.runners.stepwise.settings import StepwiseSettings
from tune_sgd.settings.checks import accepts
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.batch_statistics import BatchStatistics
from tune_sgd.training import health
from tune_sgd.training.batch_cursor import smallest_batch
from tune_sgd.training.results import ResultBuilder
from tune_sgd.training.state import FIELDS, TrainState
from tune_sgd.utils.seeding import derive_seed, seed_all
from tune_sgd.utils.serialization import Serialized


class WorkerView(NamedTuple):
    """What `foreach_worker` passes: a worker's first replica."""

    worker_idx: int
    device: torch.device
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer


class StepwiseRunner(Runner[StepwiseSettings]):
    """The runner of `DistributedSGD`."""

    checkpoint_fields = FIELDS
    state: TrainState

    def set_up(self, spec: RunSpec[StepwiseSettings], state: dict[str, Any] | None) -> None:
        code = dict(spec.load_code())
        config = spec.load_config()
        comm = self.comm
        self._spec = spec
        given_config = split_config(config)
        self._place = divmod(comm.rank, spec.settings.devices_per_worker)
        creator = code["model_creator"]
        code["model_creator"] = lambda _: creator(*self._place)
        # By rank, for models that make their own data. All then take rank 0's weights.
        seed = derive_seed("model", spec.seed, comm.rank) if comm.rank else spec.seed
        seed_all(seed)
        components = build_components(code, config, comm, spec.settings, self.timeline)
        if len(components.strategy.models) > 1:
            raise SettingsError("model_creator returned several modules. Expected one.")
        self.strategy = components.strategy
        results = ResultBuilder(spec.trial, comm.rank)
        self.state = TrainState(self.strategy, given_config, spec.seed, results)
        self._splitter = BatchSplitter(comm.rank, comm.size, smallest_batch(self.strategy.models))
        self._statistics = BatchStatistics(self.strategy, lambda value: self.comm.gather(value))
        self.state.finish_building(None, components.criterion)
        if state is not None:
            self._load(state)

    def iterate(self) -> dict[str, Any]:
        return self.step(None, fetch_stats=True) or {}

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        return self.state.state_dict(wanted, operator={})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if all(self.comm.gather(self.state.can_load_in_place)):
            return self._load(state)
        before = self.state
        statistics = self._statistics
        try:
            self.set_up(self._spec, state)
        except CheckpointError:
            self.state = before
            self._statistics = statistics
            self.strategy = before.strategy
            raise

    def _load(self, state: dict[str, Any]) -> None:
        # Of a trainer's checkpoint only the count of steps applies, since there are no epochs.
        position = Position(0, state["position"]["global_step"]).state_dict()
        unused = {"position": position, "diverged": False, "metric_keys": []}
        self.state.load_state_dict(state | unused)

    def tear_down(self) -> None:
        super().tear_down()
        vars(self).pop("state", None)
        vars(self).pop("_statistics", None)

    def step(self, pickled_batch: bytes | None, fetch_stats: bool) -> dict[str, Any] | None:
        strategy = self.state.strategy
        position = self.state.position
        comm = self.comm
        with self.timeline.span("data"):
            args, kwargs, share, total = self._local_batch(pickled_batch)
        self.state.seed_step(comm.rank)
        if not strategy.models[0].training or not strategy.has_managed:
            self.state.modes.set(training=True)
        strategy.begin_step(share)
        self._statistics.begin(total, not share)
        try:
            loss = strategy.managed_step(self._forward_backward, args, kwargs)
        finally:
            self._statistics.end()
        strategy.end_step()
        strategy.buffers.share_after_step(comm)
        position.global_step += 1
        if not fetch_stats:
            return None
        own = loss.item() * share if share else 0.0, health.weight_norms(strategy.models)
        losses, norms = zip(*comm.gather(own), strict=True)
        finite = health.weights_are_finite(norms, strategy.models)
        return {"loss": sum(losses), "global_step": position.global_step, "diverged": not finite}

    def warmup(self, pickled_batch: bytes | None) -> None:
        state = self.comm.gather(copy.deepcopy(self.state_dict(wanted=self.comm.rank == 0)))[0]
        self.step(pickled_batch, fetch_stats=False)
        self.load_state_dict(state)

    def call_with_model(self, function: Serialized, only_first: bool) -> bytes | None:
        self.state.strategy.buffers.share(self.comm)
        if only_first and self.comm.rank:
            return None
        return function.dumps(function.load()(self.state.strategy.models[0]))

    def call_with_worker(self, function: Serialized) -> bytes | None:
        if self._place[1]:
            return None
        model = self.state.strategy.models[0]
        optimizer = self.state.strategy.optimizers[0]
        view = WorkerView(self._place[0], self.comm.device, model, optimizer)
        call = function.load()
        return function.dumps(call(view) if accepts(call, 1) else call())

    def _forward_backward(self, args: Any, kwargs: Mapping[str, Any]) -> torch.Tensor:
        strategy = self.state.strategy
        with self.timeline.span("forward"), strategy.precision.autocast():
            loss = strategy.models[0](*args, **kwargs)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise SettingsError(
                "The module from model_creator must return its mean loss as a tensor with one "
                f"number, but it returned {getattr(loss, 'shape', type(loss).__name__)}."
            )
        self._statistics.wait()
        strategy.backward(loss)
        return loss

    def _local_batch(
        self, pickled_batch: bytes | None
    ) -> tuple[Any, Mapping[str, Any], float, int | None]:
        """The arguments of the module's call on this rank, its share, and the batch's length."""
        comm = self.comm
        if pickled_batch is None:
            return (), {}, 1 / comm.size, None
        batch = pickle.loads(pickled_batch)
        total = count_samples(batch)
        part, samples = self._splitter.cut(total)
        own = to_device(slice_batch(batch, part, total), comm.device)
        if isinstance(own, Mapping):
            return (), own, samples / total, total
        return own if isinstance(own, list | tuple) else (own,), {}, samples / total, total
