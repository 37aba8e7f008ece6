"""strategy="fsdp", beside plain PyTorch and "ddp". The contract suite has its resumes and kills."""

import copy
import io
import os
import resource
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests import faults, toys
from tests.contract.subjects import needs_fsdp
from tests.quick_trainer import QuickSGD, QuickTrainer, begin, iterate
from tune_sgd import (
    CheckpointError,
    PyTorchTrainer,
    SettingsError,
    TrainingOperator,
    TuneSGDError,
    load_model,
)
from tune_sgd.errors import ReplicaLostError
from tune_sgd.pool.pool import Pool

pytestmark = [needs_fsdp, pytest.mark.slow]


class Block(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        self.up, self.down = nn.Linear(8, 2), nn.Linear(2, 8)  # 2 rows leave rank 2 of 3 with none.
        self.noise = nn.Sequential(*[nn.BatchNorm1d(5), nn.Dropout(0.2)] * noisy)

    def forward(self, states):
        return (states + self.noise(self.down(self.up(states).tanh()))).view(states.shape)


class Language(nn.Module):
    """With tied weights, a frozen block, an unused layer, and writes to its blocks' outputs."""

    def __init__(self, config):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(Block(config.get("noisy", False)) for _ in range(3))
        self.blocks[1].requires_grad_(False)
        self.unused = nn.Linear(3, 3)

    def forward(self, tokens):
        states = self.embedding(tokens)
        for block in self.blocks:
            states = block(states).mul_(0.7)
        return self.head(states).transpose(1, 2)


def on_meta(config):
    with torch.device("meta"):
        return Language(config)


def text(count, seed=0):
    """Targets of -100 pad the rows to unequal lengths."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(11, (count, 5), generator=generator)
    is_padding = torch.arange(5) > torch.randint(5, (count, 1), generator=generator)
    return TensorDataset(tokens, ((tokens + 1) % 11).masked_fill(is_padding, -100))


def adamw(model, config):
    return torch.optim.AdamW(model.parameters(), config.get("lr", 0.01), eps=1e-3)


#: The last batch of each has one sample.
LANGUAGE = toys.REGRESSION | {
    "model_creator": Language,
    "data_creator": lambda config: (text(29), text(8, seed=1)),
    "optimizer_creator": adamw,
    "loss_creator": nn.CrossEntropyLoss,
    "batch_size": 7,
    "dataloader_config": toys.IN_ORDER,
    "find_unused_parameters": True,
}
FSDP = LANGUAGE | {"strategy": "fsdp"}


@pytest.fixture(scope="module")
def run():
    """Begins a run on warm replicas."""
    pools = {}

    def start(workers=3, **settings):
        settings = FSDP | settings | {"num_workers": workers}
        if workers not in pools or pools[workers]._session.is_closed:
            pools[workers] = QuickTrainer(**settings)
        begin(pools[workers], **settings)._session.start()
        return pools[workers]

    yield start
    for each in pools.values():
        each.shutdown()


@pytest.fixture(autouse=True)
def _nothing_is_left():
    """The warm replicas outlast each test."""


def weights(trainer):
    return toys.flat(trainer.get_model())


def plain(**options):
    batches = DataLoader(text(29), 7)
    return toys.plain_training(batches, 2, Language, adamw, functional.cross_entropy, **options)


@pytest.mark.parametrize(
    ("workers", "settings"),
    [
        (2, {"backend": "gloo"}),
        (3, {"max_grad_norm": 0.05}),
        (3, {"micro_batch_size": 2}),
        (3, {"fsdp_wrap": [nn.Linear, "Embedding"]}),
    ],
)
def test_it_learns_and_scores_what_plain_pytorch_does(run, workers, settings):
    trainer, expected = run(workers, **settings), plain(max_grad_norm=settings.get("max_grad_norm"))
    result = [iterate(trainer) for _ in range(2)][-1]
    toys.assert_close(weights(trainer), expected)
    tokens, target = text(8, seed=1).tensors
    loss = functional.cross_entropy(expected(tokens), target).item()
    assert (result["val_loss"], result["val_samples"]) == (pytest.approx(loss, abs=1e-5), 8)
    torch.testing.assert_close(trainer.predict(tokens[:2]), expected(tokens[:2]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"micro_batch_size": 2, "batch_size": 10}, 1e-5),
        ({"precision": "bf16"}, 1e-4),
        ({"precision": "fp16", "max_grad_norm": 0.05}, 1e-4),
    ],
)
def test_it_equals_ddp_with_batch_norm_and_dropout(run, settings, tolerance):
    def learned(strategy):
        trainer = run(**settings, strategy=strategy, config={"noisy": True})
        return [iterate(trainer) for _ in range(2)][-1]["val_loss"], weights(trainer)

    (loss, got), (expected_loss, expected) = learned("fsdp"), learned("ddp")
    assert (got - toys.flat(toys.initial(Language, {"noisy": True})))[:88].abs().max() > 1e-3
    toys.assert_close(got, expected, tolerance)
    assert loss == pytest.approx(expected_loss, abs=10 * tolerance)


def test_a_rank_holds_its_rows_of_weights_gradients_and_optimizer_state(run):
    def rows(operator):
        weight = operator.model.head.weight
        held = weight, weight.grad, operator.optimizer.state[weight]["exp_avg"]
        return {len(each.to_local()) for each in held}

    (trainer := run()).train(1)
    assert trainer.apply_all_operators(rows) == [{4}, {4}, {3}]


class Accumulating(TrainingOperator):
    """Its own step over two batches, a thaw, and its own collective after an uneven validation."""

    def train_batch(self, batch, batch_info):
        self.model.blocks[1].requires_grad_(self.global_step >= 2)
        (loss := self.compute_loss(batch)).backward()
        if self.global_step % 2:
            self.norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"loss": loss, "norm": self.norm if self.global_step % 2 else 0.0}

    def validate(self, iterator, info):
        dist.all_reduce(count := torch.tensor(sum(len(self.model(x)) for x, _ in iterator)))
        return {"count": count}


def test_an_operators_own_steps_equal_ddp_across_a_restore(run, tmp_path):
    def learned(strategy):
        trainer = run(training_operator_cls=Accumulating, strategy=strategy)
        trainer.train(3)
        path = trainer.save(tmp_path / "run.pt")
        (trainer := run(training_operator_cls=Accumulating, strategy=strategy)).restore(path)
        norm = trainer.train(3)["train_norm"]
        assert trainer.validate()["val_count"] == 8
        return norm, weights(trainer)

    (norm, got), (expected_norm, expected) = learned("fsdp"), learned("ddp")
    toys.assert_close(got, expected)
    assert norm == pytest.approx(expected_norm, rel=1e-5)


class Penalized(TrainingOperator):
    def compute_loss(self, batch):
        weights = self.model.parameters() if self.model.training else ()
        return super().compute_loss(batch) + 0.01 * sum(each.square().sum() for each in weights)

    def loss_weight(self, batch):
        return (batch[1] != -100).sum()

    def train_batch(self, batch, batch_info):
        metrics, weight = super().train_batch(batch, batch_info), self.model.head.weight
        norms = {"grad": weight.grad.norm().item(), "most": float(weight.detach().abs().max())}
        return metrics | norms | {"norm": torch.linalg.norm(weight.detach())}


def test_a_weight_penalty_and_logged_norms_are_those_of_whole_weights(run):
    def learned(**settings):
        trainer = run(training_operator_cls=Penalized, micro_batch_size=2, **settings)
        result = trainer.train()
        return [result[f"train_{key}"] for key in ("grad", "most", "norm")], weights(trainer)

    torch.testing.assert_close(learned(), learned(workers=0), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.head.weight.norm(), "Compute it on every rank"),
        (lambda model: torch.save(model.state_dict(), io.BytesIO()), "cannot be saved"),
    ],
)
def test_one_ranks_shard_is_not_taken_for_the_whole(run, use, message):
    with pytest.raises(SettingsError, match=message):
        run().apply_all_operators(lambda operator: operator.world_rank or use(operator.model))


def test_one_rank_alone_may_call_the_model(run):
    tokens = text(2).tensors[0]
    outputs = run().apply_all_operators(
        lambda operator: operator.model(tokens).detach() if operator.world_rank == 1 else None
    )
    torch.testing.assert_close(outputs[1], toys.initial(Language)(tokens))


@pytest.mark.parametrize(
    ("first", "second"), [({}, {"workers": 2}), ({}, {"strategy": "ps"}), ({"workers": 0}, {})]
)
def test_a_checkpoint_goes_on_at_any_worker_count_and_strategy(run, tmp_path, first, second):
    (trainer := run(**first)).train(3)
    path, saved = trainer.save(tmp_path / "run.pt"), weights(trainer)
    state = torch.load(path, weights_only=True)
    assert state["tune_sgd_format"] == 3
    assert torch.equal(toys.flat_states(state["models"]), saved)
    model = load_model(path, on_meta)
    assert (type(model), model.head.weight) == (Language, model.embedding.weight)
    assert torch.equal(toys.flat(model), saved)
    (trainer := run(**second)).restore(path)
    trainer.train(7)
    toys.assert_close(weights(trainer), plain())


def test_a_checkpoint_crosses_machines_in_chunks(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Pool, "is_beside_caller", lambda pool, every_rank: False)
    monkeypatch.setattr("tune_sgd.pool.transfer.CHUNK_BYTES", 5000)
    (trainer := run()).train(3)
    path = trainer.save(tmp_path / "run.pt")
    for _ in range(2):  # Into a run that is built, and then into one that is not.
        trainer.restore(path)
        trainer.train(7)
        toys.assert_close(weights(trainer), plain())
        begin(trainer, **FSDP, num_workers=3)


def test_a_full_disk_fails_the_save_and_the_run_goes_on(run, tmp_path):
    def limit_files(most):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))

    (trainer := run(2, backend="gloo")).train(3)
    trainer.apply_all_workers(lambda: limit_files(4000))
    with pytest.raises(CheckpointError, match="full disk"):
        trainer.save(tmp_path / "run.pt")
    trainer.apply_all_workers(lambda: limit_files(resource.RLIM_INFINITY))
    assert not os.listdir(tmp_path)
    trainer.train(7)
    toys.assert_close(weights(trainer), plain())


def test_an_error_inside_a_block_leaves_the_run_whole(run):
    def fail(operator):
        operator.model.blocks[2].up.register_forward_hook(
            lambda module, *_: (
                module._forward_hooks.clear() or (1 / (operator.world_rank - 1) and None)
            )
        )

    (trainer := run(max_grad_norm=0.05)).train(3)
    trainer.apply_all_operators(fail)
    with pytest.raises(TuneSGDError, match="ZeroDivision"):
        trainer.validate()
    trainer.train(7)
    toys.assert_close(weights(trainer), plain(max_grad_norm=0.05))


class FaultyLanguage(faults.Faulty):
    def loss_weight(self, batch):
        return (batch[1] != -100).sum()


def test_a_recovery_may_shrink_the_pool_and_a_resize_grow_it(trainer, tmp_path):
    faulty = faults.with_faults(tmp_path, ("train", 4, 1, "kill"))
    faulty["training_operator_cls"] = FaultyLanguage
    sharded = trainer(**FSDP | faulty, max_retries=1, min_workers=1)
    assert [sharded.train(3)["restarts"] for _ in range(2)] == [0, 1]
    sharded.resize(3)
    sharded.train(4)
    toys.assert_close(weights(sharded), plain())


def test_without_a_snapshot_the_shards_are_lost_with_their_replica(trainer):
    (sharded := trainer(**FSDP)).train(1)
    os.kill(sharded.apply_all_workers(os.getpid)[1], signal.SIGKILL)
    with pytest.raises(ReplicaLostError):
        sharded.train(1, max_retries=1)


def test_a_diverged_trial_reports_the_worst(run):
    result = iterate(run(optimizer_creator=toys.sgd, config={"lr": 1e30}))
    assert result["diverged"]
    assert result["val_loss"] >= 1e30


def test_a_meta_model_starts_alike_everywhere_and_is_never_whole(run):
    def watched(config):
        def reset(layer, original=nn.Linear.reset_parameters):
            real = {p for p in model.parameters() if not p.is_meta}
            os.environ["MOST"] = str(max(len(real), int(os.getenv("MOST", "0"))))
            original(layer)

        model = on_meta(config)
        for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
            layer.reset_parameters = reset.__get__(layer)
        return model

    trainer = run(model_creator=watched, config={"noisy": True})
    assert trainer.apply_all_workers(lambda: os.environ["MOST"]) == ["2"] * 3
    first = trainer.state_dict()["models"][0]
    assert 0.8 < first["embedding.weight"].std() < 1.2
    assert not torch.equal(first["blocks.0.up.weight"], first["blocks.1.up.weight"])
    assert first["blocks.2.noise.0.running_var"].tolist() == [1] * 5
    for other in ({"workers": 0}, {"workers": 2}, {"strategy": "ddp"}):
        got = weights(run(model_creator=on_meta, config={"noisy": True}, **other))
        assert torch.equal(got, toys.flat_states([first]))


@pytest.mark.parametrize("other", [{"strategy": "ps"}, {"strategy": "ddp"}])
def test_a_meta_model_trains_alike_under_any_strategy(run, other):
    (trainer := run(model_creator=on_meta)).train()
    expected = weights(trainer)
    (trainer := run(model_creator=on_meta, **other)).train()
    toys.assert_close(weights(trainer), expected)


class Adapted(nn.Sequential):
    """A real backbone under a head on the meta device, which it initializes in its own way."""

    def __init__(self, config):
        super().__init__(Language(config).requires_grad_(False), nn.Linear(5, 5, device="meta"))

    def _init_weights(self, module):
        for parameter in module.parameters():
            nn.init.constant_(parameter, 0.25)


def test_a_real_backbone_stays_as_it_is_and_out_of_the_file(run, tmp_path):
    (trainer := run(model_creator=Adapted, checkpoint_frozen=False)).train(1)
    path, model = trainer.save(tmp_path / "run.pt"), trainer.get_model()
    assert torch.equal(toys.flat(model[0]), toys.flat(toys.initial(Language)))
    assert 0 < (model[1].weight - 0.25).abs().max() <= 0.011
    assert list(torch.load(path)["models"][0]) == ["1.weight", "1.bias", "tune_sgd_frozen"]
    trainer.train(1)
    trainer.restore(path)
    assert torch.equal(weights(trainer), toys.flat(model))


def test_an_initialization_that_the_meta_device_loses_gets_a_warning(trainer, recwarn):
    def scaled(config):
        nn.init.zeros_((model := on_meta(config)).blocks[0].down.weight)
        return model

    trainer(0, **FSDP | {"model_creator": on_meta, "config": {"noisy": True}})
    assert not [each for each in recwarn if "is lost" in str(each.message)]
    with pytest.warns(UserWarning, match="is lost"):
        trainer(0, **FSDP | {"model_creator": scaled})


def with_parameter(parameter):
    def create(config):
        (model := Language(config)).extra = nn.Parameter(parameter)
        return model

    return {"model_creator": create}


class Branching(TrainingOperator):
    def compute_loss(self, batch):
        def branch(module, inputs, output):
            return output + (module.unused.bias if self.world_rank else module.unused.weight).sum()

        with self.model.register_forward_hook(branch, prepend=True):
            return super().compute_loss(batch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (with_parameter(torch.ones(())), r"scalar parameter extra.*\(1,\)"),
        (with_parameter(torch.ones(2, device="meta")), "extra is on the meta.*reset_parameters"),
        ({"optimizer_creator": lambda m, c: torch.optim.LBFGS(m.parameters())}, "LBFGS"),
        ({"fsdp_wrap": "Blok"}, "fsdp_wrap names Blok"),
        ({"training_operator_cls": Branching}, "reach different parameters"),
    ],
)
def test_what_it_cannot_do_right_is_refused(run, settings, message):
    with pytest.raises(SettingsError, match=message):
        run(2, **settings).train(1)


@pytest.mark.parametrize("name", ["virtual_workers", "max_workers", "grad_shard_bytes"])
def test_a_combination_is_refused_before_any_replica_starts(name):
    with pytest.raises(SettingsError, match=f"'fsdp' cannot be used with {name}"):
        PyTorchTrainer.as_trainable(**FSDP, **{name: 4}).default_resource_request({})
    with pytest.raises(SettingsError, match="strategy='fsdp' cannot be used"):
        QuickSGD(lambda worker, device: None, 2, strategy="fsdp")


@pytest.mark.frameworks
def test_a_peft_gpt2_from_the_meta_device_equals_ddp(run, recwarn):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

    def gpt2(config):
        sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
        shape = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        with torch.device("meta"):
            model = transformers.GPT2LMHeadModel(shape)
        model.activation_checkpointing_enable()
        lora = peft.LoraConfig(r=2, fan_in_fan_out=True, modules_to_save=["ln_f"])
        return peft.get_peft_model(model, lora)

    def learned(strategy):
        rows = [{"input_ids": tokens, "labels": tokens} for tokens, _ in text(29)]
        task = {"model_creator": gpt2, "data_creator": lambda c: rows, "loss_creator": None}
        (trainer := run(2, **task, strategy=strategy)).train()
        return trainer.get_model()

    got = learned("fsdp")
    assert not [each for each in recwarn if "is lost" in str(each.message)]
    first = run(2, model_creator=gpt2).get_model().transformer.h[0].attn.c_attn
    assert first.lora_A.default.weight.any()
    assert not first.lora_B.default.weight.any()
    toys.assert_close(toys.flat(got), learned("ddp"))
    block = got.transformer.h[0]
    assert block.attn.c_attn.lora_B.default.weight.abs().max() > 1e-3
    # GPT-2 draws at 0.02, and scales that down for the layers that end a residual branch.
    assert block.mlp.c_fc.weight.std() == pytest.approx(0.02, rel=0.2)
    assert block.mlp.c_proj.weight.std() == pytest.approx(0.01, rel=0.2)


def loop(config, trial):
    """The optimizer is built before `prepare`, and a moving average is what it hands over."""
    model = Language(config)
    early, average = list(model.parameters()), copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adagrad(early, 0.05, initial_accumulator_value=0.1)
    *_, batches = trial.prepare(optimizer, model, DataLoader(text(29), 7))
    validation = trial.prepare_eval(DataLoader(text(8, seed=1), 7))
    trial.prepare_inference(average)
    for _ in trial.epochs(2):
        for step, (tokens, target) in enumerate(batches):
            with trial.no_sync() if step in (0, 2) else torch.enable_grad():
                functional.cross_entropy(model(tokens), target).backward()
            if step not in (0, 2):
                norm = nn.utils.clip_grad_norm_(
                    early if config.get("stale") else model.parameters(), 0.5
                )
                optimizer.step()
                optimizer.zero_grad()
                for kept, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    kept.lerp_(parameter.detach(), 0.5)
        with torch.no_grad():
            means = [average(tokens).square().mean((1, 2)) for tokens, _ in validation]
            sample = model(tokens) if trial.world_rank == 0 else None
        assert sample is None or sample.isfinite().all()
        trial.report(val_size=torch.cat(means).mean(), norm=norm, as_number=norm.item())


def test_a_loop_learns_what_it_does_on_one_worker(trials, tmp_path):
    def outcome(workers, saved=None):
        settings = {"strategy": "fsdp", "shard_validation": saved is None}
        rows = trials.of(loop, workers, saved, settings).rows()
        trials.session.save(tmp_path / "run.pt")
        figures = [rows[-1][key] for key in ("val_size", "norm", "as_number")]
        return figures, trials.weights(), toys.flat(load_model(tmp_path / "run.pt", Language))

    expected = outcome(1)
    torch.testing.assert_close(outcome(3), expected, rtol=0, atol=1e-5)
    trials.of(loop, 3, settings={"strategy": "fsdp"}).rows(1)
    torch.testing.assert_close(outcome(3, trials.save()), expected, rtol=0, atol=1e-5)
    with pytest.raises(SettingsError, match="taken from its model before"):
        trials.of(loop, 3, settings={"strategy": "fsdp"}, stale=True).rows()


def test_whole_weights_need_no_gather_that_gloo_lacks_on_a_gpu(trials):
    def train(config, trial):
        from torch.distributed import _functional_collectives as collectives

        from tune_sgd.strategies.fsdp import scalars

        model = nn.Sequential(nn.Linear(3, 4))
        expected = model[0].weight.detach().clone()
        trial.prepare(model)
        scalars.lacks_torchs_gather = lambda server: True
        collectives.all_gather_tensor = collectives.all_gather_single = None
        for _ in trial.epochs(1):
            trial.report(error=(model[0].weight.full_tensor() - expected).abs().sum())

    settings = {"strategy": "fsdp", "checkpoint_frozen": False}
    assert trials.of(train, 3, settings=settings).rows()[0]["error"] == 0
