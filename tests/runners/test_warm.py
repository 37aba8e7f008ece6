"""Nothing that one run does reaches the next, or a later call of a creator."""

import argparse
import types

import pytest
import torch
from torch import nn
from torch.backends import opt_einsum
from torch.utils.data import TensorDataset

from tests import toys
from tests.quick_trainer import begin
from tests.toys import REGRESSION, assert_close, weights
from tune_sgd import load_model


@pytest.mark.parametrize("num_workers", [0, 1])
def test_each_call_of_a_creator_sees_the_config_as_it_was_given(trainer, tmp_path, num_workers):
    def model(config):
        assert vars(config["args"]).pop("act") == "tanh"
        return toys.mlp({"width": config["net"]["widths"].pop(), **config["net"].pop("more")})

    def data(config):
        config["net"]["more"]["outputs"] = 2
        return toys.points(4)

    args = argparse.Namespace(act="tanh")
    config = {"net": {"widths": [3, 5], "more": {}}, "args": args}
    run = trainer(num_workers, model_creator=model, data_creator=data, config=config)
    path = run.save(tmp_path / "run.pt")
    for built in (run.get_model(), run.get_model(), load_model(path, model, {"args": args})):
        assert built[3].weight.shape == (2, 5)


@pytest.mark.parametrize(
    "vectors",
    [
        lambda config: config["vectors"],
        lambda config: config["vocabulary"].vectors,
        lambda config: config["data"].vectors,
        lambda config: torch.from_numpy(config["data"].array),
    ],
)
def test_kept_data_that_becomes_weights_is_not_trained(trainer, vectors):
    def data(config):
        made = TensorDataset(torch.arange(20) % 5, torch.ones(20, 2))
        made.vectors, made.array = torch.randn(5, 2), torch.randn(5, 2).numpy()
        vocabulary = types.SimpleNamespace(vectors=torch.randn(5, 2))
        config.update(data=made, vocabulary=vocabulary, vectors=torch.randn(5, 2))
        return made

    settings = REGRESSION | {"data_creator": data, "data_keys": (), "num_workers": 0}
    settings["model_creator"] = lambda c: nn.Embedding.from_pretrained(vectors(c), freeze=False)
    run = trainer(**settings)
    run.train()
    cold = weights(run)
    begin(run, **settings).train()
    assert_close(run, cold, tolerance=0)


def test_every_warm_run_is_compiled(trainer):
    def compiled(config):
        def backend(graph, inputs):
            config["graphs"].append(graph)
            return graph

        return torch.compile(toys.mlp(config), backend=backend, dynamic=False)

    def few_recompiles():
        torch._dynamo.config.cache_size_limit = 2

    settings = REGRESSION | {"model_creator": compiled, "initialization_hook": few_recompiles}
    run = trainer(1, **settings, config={"graphs": []})
    for width in range(2, 7):
        begin(run, **settings, config={"graphs": [], "width": width}).train(1)
        assert run.apply_all_operators(lambda op: len(op.config["graphs"])) == [1]


def read_switches():
    backends = torch.backends
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_float32_matmul_precision(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.is_anomaly_check_nan_enabled(),
        torch.get_autocast_dtype("cpu"),
        torch.is_warn_always_enabled(),
        (torch.tensor(1e-40, dtype=torch.float32, device="cpu") * 1).item() == 0,
        backends.cudnn.enabled,
        backends.cudnn.allow_tf32,
        backends.cuda.matmul.allow_tf32,
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.cuda.flash_sdp_enabled(),
        backends.mkldnn.enabled,
        backends.mha.get_fastpath_enabled(),
        opt_einsum.strategy,
        torch.is_autocast_enabled("cpu"),
        torch._dynamo.config.suppress_errors,
        torch.utils.deterministic.fill_uninitialized_memory,
    )


def flip_switches():
    backends = torch.backends
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_anomaly_enabled(True, False)
    torch.set_autocast_dtype("cpu", torch.float16)
    torch.set_warn_always(True)
    torch.set_flush_denormal(True)
    backends.cudnn.enabled = backends.cudnn.allow_tf32 = backends.mkldnn.enabled = False
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    backends.cuda.enable_flash_sdp(False)
    backends.mha.set_fastpath_enabled(False)
    opt_einsum.strategy = "greedy"
    torch.set_autocast_enabled("cpu", True)
    torch._dynamo.config.suppress_errors = True
    torch.utils.deterministic.fill_uninitialized_memory = False


def test_torchs_switches_are_put_back(trainer):
    run = trainer(1)
    (cold,) = run.apply_all_workers(read_switches)
    run.apply_all_workers(flip_switches)
    (flipped,) = run.apply_all_workers(read_switches)
    assert all(before != after for before, after in zip(cold, flipped, strict=True))
    assert begin(run, **REGRESSION).apply_all_workers(read_switches) == [cold]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs a newer torch")
@pytest.mark.parametrize("hooked", [False, True])
def test_the_new_tf32_switch_is_the_hooks_in_every_run(trainer, hooked):
    def read():
        backends = torch.backends
        return [
            each.fp32_precision for each in (backends, backends.cuda.matmul, backends.cudnn.conv)
        ]

    def hook():
        if hooked:
            torch.backends.cuda.matmul.fp32_precision = "tf32"

    def change():
        torch.backends.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cuda.matmul.fp32_precision = "ieee"

    run = trainer(1, initialization_hook=hook)
    (cold,) = run.apply_all_workers(read)
    assert (cold[1] == "tf32") == hooked
    run.apply_all_workers(change)
    assert begin(run, **REGRESSION).apply_all_workers(read) == [cold]
