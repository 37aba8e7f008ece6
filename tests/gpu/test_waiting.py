"""How often a step waits for its device. The meta device stands in for a GPU."""

import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests import toys
from tests.trials import spec_of
from tune_sgd import SettingsError, TrainingOperator
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.runners.operator.runner import OperatorRunner
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.strategies import precision

aten = torch.ops.aten
CLASSES = {"model_creator": toys.classifier, "data_creator": toys.class_data}
PLAIN_LOSS = CLASSES | {"loss_creator": nn.CrossEntropyLoss}
WEIGHTED = CLASSES | {"loss_creator": lambda config: nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}
ADAM = {"optimizer_creator": lambda model, _: torch.optim.Adam(model.parameters(), foreach=True)}


class Reads(TorchDispatchMode):
    """Counts what is read from the meta device, and gives `value` for it."""

    count, value = 0, 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and getattr(args[0], "is_meta", False):
            if func is aten._local_scalar_dense.default:
                self.count += 1
                return torch.tensor(self.value, dtype=args[0].dtype).tolist()
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                self.count += 1
                return torch.full(args[0].shape, self.value, dtype=args[0].dtype)
        return func(*args, **kwargs)


class Mirror(Communicator):
    """Rank 0 of ranks that are all alike. It counts the round trips between their hosts."""

    gathers = 0

    def gather(self, value):
        self.gathers += self.size > 1
        return [value] * self.size

    def _nothing(self, *args):
        return None

    broadcast = weighted_sum = reduce_scatter = all_gather = _nothing


def runner_of(ranks, **settings):
    runner = OperatorRunner(Mirror(0, ranks, torch.device("meta"), "nccl"))
    runner.set_up(spec_of(OperatorSettings, **toys.REGRESSION | toys.PLAIN | settings), None)
    return runner


def per_step(ranks, validating=False, **settings):
    """The reads and the round trips that each further step adds."""
    runner, counts = runner_of(ranks, **settings), []
    call = runner.loop.validate if validating else runner.loop.train
    for steps in (2, 1, 3):
        runner.comm.gathers = 0
        with Reads() as reads:
            call(steps, {})
        assert reads.count, "the result is read, so the count must see that"
        counts.append((reads.count, runner.comm.gathers))
    return tuple((more - fewer) / 2 for fewer, more in zip(*counts[1:], strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        PLAIN_LOSS | ADAM | {"max_grad_norm": 1},
        PLAIN_LOSS | {"micro_batch_size": 2},
        {"model_creator": toys.batch_norm_mlp, "sync_batch_norm": False},
        PLAIN_LOSS | ADAM | {"max_grad_norm": 1, "strategy": "ps"},
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_step_reads_nothing_and_makes_no_round_trip(ranks, settings):
    assert per_step(ranks, **settings) == (0, 0)


@pytest.mark.parametrize("settings", [{}, {"micro_batch_size": 2}])
@pytest.mark.parametrize("ranks", [1, 2])
def test_class_weights_are_counted_on_the_host(ranks, settings):
    assert per_step(ranks, **WEIGHTED, **settings) == (0, ranks - 1)
    assert per_step(ranks, validating=True, **WEIGHTED, **settings) == (0, 0)


class OwnWeight(TrainingOperator):
    def loss_weight(self, batch):
        return batch[1].sum()


def test_an_operators_own_weight_is_read_only_if_other_ranks_need_it():
    own = functools.partial(per_step, training_operator_cls=OwnWeight, **PLAIN_LOSS)
    assert [own(1), own(2, validating=True), own(2)] == [(0, 0), (0, 0), (1, 1)]


def test_a_weight_that_is_read_late_is_still_checked():
    runner = runner_of(1, training_operator_cls=OwnWeight, **PLAIN_LOSS)
    with Reads() as reads, pytest.raises(SettingsError, match="loss_weight returned -1"):  # noqa: PT012
        reads.value = -1
        runner.loop.train(2, {})


def test_the_parameter_server_adds_no_read_to_the_loss_scalers(monkeypatch):
    class Scaler:
        """torch's has no kernels for the meta device. It reads one flag for each optimizer."""

        def __init__(self, *args, **kwargs):
            self.is_enabled, self.scale = lambda: True, lambda loss: loss
            self.unscale_ = self.step = self.update = lambda *args: None

    monkeypatch.setattr(precision, "_Scaler", Scaler)
    assert per_step(2, strategy="ps") == (0, 0)


def test_a_restore_puts_only_this_ranks_optimizer_state_on_the_device():
    class Moved(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            is_move = func is aten._to_copy.default and args[0].is_cpu and result.is_meta
            self.elements += result.numel() if is_move else 0
            return result

    config = {"width": 100}
    optimizer = toys.sgd(model := toys.initial(config=config), config)
    model(torch.ones(4)).backward()
    optimizer.step()
    strategy = runner_of(4, strategy="ps", config=config).strategy
    with Moved() as moved:
        strategy.load_optimizer_states([optimizer.state_dict()])
    assert moved.elements == pytest.approx(len(toys.flat(model)) / 4, abs=1)
