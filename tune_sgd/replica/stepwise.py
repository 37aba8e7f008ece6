"""The worker behind `DistributedSGD`: a module whose call gives its loss, one step at a time."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.parcel import Parcel
from tune_sgd.replica import health
from tune_sgd.replica.batches import count_samples, slice_batch, to_device
from tune_sgd.replica.buffers import Buffers
from tune_sgd.replica.data.pieces import Cutter
from tune_sgd.replica.parts import build_parts
from tune_sgd.replica.position import Position
from tune_sgd.replica.schedule import Schedule
from tune_sgd.replica.state import Learner
from tune_sgd.replica.worker import Saved, Worker, read_saved
from tune_sgd.seeding import derive_seed, seed_all, step_seed
from tune_sgd.settings import Plan
from tune_sgd.settings.checks import accepts
from tune_sgd.sync.group import Group
from tune_sgd.sync.strategies import make_sync


class WorkerView(NamedTuple):
    """What `foreach_worker` passes: a worker's first replica."""

    worker_idx: int
    device: torch.device
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer


class StepwiseWorker(Worker):
    _learner: Learner | None = None

    @property
    def learner(self) -> Learner:
        assert self._learner is not None, "build comes first"
        return self._learner

    def build(self, plan: Plan, saved: Saved | None) -> None:
        code, config, group = plan.open_code(), plan.open_config(), self.group
        self._place = divmod(group.rank, plan.devices_per_worker)
        creator = code["model_creator"]
        # By rank, for models that make their own data. All then take rank 0's weights.
        seed_all(
            derive_seed("model", plan.seed, group.rank) if group.rank else plan.seed, group.device
        )
        parts = build_parts(
            {**code, "model_creator": lambda _: creator(*self._place)}, config, group
        )
        if len(parts.models) > 1:
            raise SettingsError("model_creator returned several modules. Expected one.")
        sync = make_sync(parts.models, parts.optimizers, group, plan.step, self.timeline)
        self._learner = Learner(sync, Schedule(parts.optimizers, [], None), config)
        self._buffers = Buffers(parts.models)
        self._seed, self._steps = plan.seed, 0
        if saved is not None:
            self.load(saved)

    def close(self) -> None:
        self.detach()
        self._learner = None

    def attach(self, group: Group) -> None:
        super().attach(group)
        if self._learner is not None:
            self._learner.sync.attach(group)

    def detach(self) -> None:
        if self._learner is not None:
            self._learner.sync.detach()

    def step(self, pickled_batch: bytes | None, fetch_stats: bool) -> dict[str, Any] | None:
        sync, group = self.learner.sync, self.group
        with self.timeline.span("data"):
            args, kwargs, share = self._own_part(pickled_batch)
        seed_all(step_seed(self._seed, self._steps, group.rank), group.device)
        sync.models[0].train()
        sync.begin_step(share)
        loss = sync.managed_step(self._learn, args, kwargs)
        sync.end_step()
        self._buffers.share_after_step(group)
        self._steps += 1
        if not fetch_stats:
            return None
        own = loss.item() * share if share else 0.0
        losses, norms = zip(*group.gather((own, health.weight_norms(sync.models))), strict=True)
        finite = health.weights_are_finite(norms, sync.models)
        return {"loss": sum(losses), "global_step": self._steps, "diverged": not finite}

    def warmup(self, pickled_batch: bytes | None) -> None:
        state = self.group.gather(copy.deepcopy(self.state(wanted=self.group.rank == 0)))[0]
        self.step(pickled_batch, fetch_stats=False)
        self._load(state)

    def call_with_model(self, function: Parcel, ranks: int) -> bytes | None:
        self._buffers.share(self.group)
        if self.group.rank >= ranks:
            return None
        return function.dumps(function.open()(self.learner.sync.models[0]))

    def call_with_worker(self, function: Parcel) -> bytes | None:
        if self._place[1]:
            return None
        sync, call = self.learner.sync, function.open()
        view = WorkerView(self._place[0], self.group.device, sync.models[0], sync.optimizers[0])
        return function.dumps(call(view) if accepts(call, 1) else call())

    def state(self, wanted: bool) -> dict[str, Any] | None:
        optimizer_states = self.learner.sync.optimizer_states()
        if not wanted:
            return None
        return self.learner.state_dict(optimizer_states, self._seed, Position(0, self._steps))

    def load(self, saved: Saved) -> None:
        self._load(read_saved(saved))

    def _load(self, state: Mapping[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self._seed, self._steps = state["seed"], state["position"]["global_step"]

    def _learn(self, args: Any, kwargs: Mapping[str, Any]) -> torch.Tensor:
        sync = self.learner.sync
        with self.timeline.span("forward"), sync.autocast():
            loss = sync.models[0](*args, **kwargs)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise SettingsError(
                "The module from model_creator must return its mean loss as a tensor with one "
                f"number, but it returned {getattr(loss, 'shape', type(loss).__name__)}."
            )
        sync.backward(loss)
        return loss

    def _own_part(self, pickled_batch: bytes | None) -> tuple[Any, Mapping[str, Any], float]:
        """The arguments of the module's call, and how much its gradient counts."""
        group = self.group
        if pickled_batch is None:
            return (), {}, 1 / group.size
        batch = pickle.loads(pickled_batch)
        total = count_samples(batch)
        least = 2 if self._buffers.has_batch_norm else 1
        part, samples = Cutter(group.rank, group.size, least).cut(total)
        own = to_device(slice_batch(batch, part, total), group.device)
        if isinstance(own, Mapping):
            return (), own, samples / total
        return own if isinstance(own, list | tuple) else (own,), {}, samples / total
