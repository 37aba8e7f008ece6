"""A 4-bit backbone with adapters, as in QLoRA, on bitsandbytes' own CPU kernels."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.trials import assert_resumed_equals_unbroken, spec_of
from tune_sgd import CheckpointError
from tune_sgd.checkpoint import file
from tune_sgd.runners.function.settings import FunctionSettings

pytestmark = pytest.mark.frameworks


def train(config, trial):
    import bitsandbytes

    torch.manual_seed(0)
    backbone = bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_type="nf4")
    backbone.weight.data *= config.get("scale", 1)
    model = nn.ModuleList([backbone.to("cpu"), nn.Linear(64, 2), nn.Linear(2, 64)])
    optimizer = torch.optim.Adam(model[1:].parameters(), 0.01)
    model, optimizer, loader = trial.prepare(model, optimizer, DataLoader(torch.randn(16, 64), 8))
    for _ in trial.epochs(3):
        for x in loader:
            optimizer.zero_grad()
            (loss := (model[0](x) + model[2](model[1](x))).square().mean()).backward()
            optimizer.step()
        trial.report(loss=loss)


@pytest.mark.parametrize("checkpoint_frozen", [True, False])
def test_it_resumes_and_its_backbone_may_be_left_out(trials, checkpoint_frozen):
    spec = spec_of(
        FunctionSettings, train=train, num_workers=1, checkpoint_frozen=checkpoint_frozen
    )
    rows = assert_resumed_equals_unbroken(trials, spec)
    assert rows[-1]["loss"] < rows[0]["loss"]
    saved = trials.save()
    assert ("0.weight" in file.read(saved)["models"][0]) == checkpoint_frozen
    with pytest.raises(CheckpointError, match="same backbone"):
        trials.of(train, 1, saved, scale=2)
