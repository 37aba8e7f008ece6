"""Lightning and transformers trials under real Tune, and their checkpoints afterwards."""

import subprocess
import sys

import pytest
import torch
from ray import cloudpickle, tune

import tune_sgd
from tests import toys
from tests.conftest import ROOT
from tests.contract import subjects
from tests.frameworks.huggingface import recipes as transformers_recipes
from tests.frameworks.lightning import recipes as lightning_recipes
from tests.test_examples import example, fashion_folder  # noqa: F401
from tests.trial import sweeps
from tune_sgd import huggingface, lightning

pytestmark = pytest.mark.frameworks
TWO = {"num_workers": 2, "coordinator_cpus": 0, "seed": 7, "timeout_s": 60}


def lightning_trainable():
    creators = lightning_recipes.Classifier, lightning_recipes.loaders
    return lightning.as_trainable(*creators, trainer_config={"max_epochs": 4}, **TWO)


def make_trainer(config):
    args = {"learning_rate": config["lr"], "num_train_epochs": 4, "warmup_steps": 20}
    return transformers_recipes.build_trainer({"model": "gpt2", "args": args})


#: These open the folder in argv[1] with no tune_sgd, and save the weights to argv[2].
OPENERS = {
    "lightning": """
import lightning, torchmetrics
from torch import nn
class Module(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        assert config["lr"] > 0
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
        self.unused = nn.Linear(1, 1)
model = Module.load_from_checkpoint(sys.argv[1] + "/lightning.ckpt")
""",
    "transformers": """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
""",
}


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "metric", "steps"), [("lightning", "val_loss", 5), ("transformers", "eval_loss", 4)]
)
def test_pbt_mutates_the_rate_and_the_winner_opens(small_ray, tmp_path, name, metric, steps):
    is_lightning = name == "lightning"
    pbt = tune_sgd.PopulationBasedTraining(
        hyperparam_mutations={"lr": tune.uniform(0.1, 0.3)}, synch=True, quantile_fraction=0.5
    )
    analysis = sweeps.run(
        lightning_trainable() if is_lightning else huggingface.as_trainable(make_trainer, **TWO),
        tmp_path,
        config={"lr": tune.grid_search([0.2, 1e-4])},
        scheduler=pbt,
        metric=metric,
        mode="min",
    )

    assert sweeps.errors(analysis) == [None] * 2
    experiment = tune_sgd.load_experiment(analysis)
    rows = experiment.history
    assert rows["config/lr"].nunique() > 2, "nothing was mutated"
    assert rows.groupby("trial_id")["global_step"].max().tolist() == [4 * steps] * 2
    warmed = (rows["global_step"] - (not is_lightning)) / 20
    assert rows["lr"].tolist() == pytest.approx((rows["config/lr"] * warmed).tolist())

    creator = lightning_recipes.Classifier if is_lightning else make_trainer
    best, opened = experiment.best_model(creator), tmp_path / "opened.pt"
    code = f"import sys, torch; sys.modules['tune_sgd'] = None\n{OPENERS[name]}"
    code += "torch.save(model.state_dict(), sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, experiment.best_checkpoint(), opened], check=True)
    assert torch.equal(toys.flat_states([torch.load(opened)]), toys.flat(best))


@pytest.mark.release
def test_a_sweep_is_trained_on_by_a_second_call(small_ray, tmp_path):
    def run(iterations):
        options = {"metric": "val_loss", "max_iterations": iterations, "progress": False}
        return tune_sgd.sweep(lightning_trainable(), {"lr": 0.1}, path=tmp_path, **options)

    run(2)
    _, expected = lightning_recipes.plain(trainer={"max_epochs": 4})
    losses = run(9).history["val_loss"].tolist()
    assert losses == pytest.approx([row["val_loss"] for row in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("subject", "name"),
    [(subjects.lightning, "lightning.ckpt"), (subjects.transformers, "model.safetensors")],
)
def test_the_frameworks_files_reach_a_coordinator_on_another_machine(
    trials, tmp_path, monkeypatch, subject, name
):
    trials.start(subject({"interval": 3})).rows(1)
    monkeypatch.setattr(trials.session.pool, "is_beside_caller", lambda every_rank: False)
    trials.session.export(tmp_path / "checkpoint.pt")
    assert (tmp_path / name).stat().st_size > 4 * len(trials.weights())


@pytest.mark.parametrize("subject", [subjects.lightning, subjects.transformers])
def test_a_stored_checkpoint_resumes_inside_its_epoch(trials, subject):
    spec, name = subject({"interval": 3}), f"{subject.__name__}_format_1.pt"
    trials.start(spec).rows(3)
    unbroken = trials.weights()
    rows = trials.start(spec, ROOT / "tests" / "data" / name).rows(2)
    assert [row["global_step"] for row in rows] == [6, 9]
    toys.assert_close(trials.weights(), unbroken)


@pytest.mark.parametrize(
    ("extra", "missing"),
    [("lightning", ["lightning", "pytorch_lightning"]), ("huggingface", ["accelerate"])],
)
def test_a_missing_extra_says_how_to_install_it(extra, missing):
    code = f"import sys; sys.modules.update(dict.fromkeys({missing})); import tune_sgd.{extra}"
    ran = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=False)
    assert f"ImportError: tune_sgd.{extra} needs" in ran.stderr
    assert f"pip install '.[{extra}]'" in ran.stderr


@pytest.mark.release
def test_the_lightning_example(small_ray, tmp_path, fashion_folder):  # noqa: F811
    script = example("lightning_fashion.py")
    cloudpickle.register_pickle_by_value(script["fashion_mnist"])
    assert (
        script["main"](["--samples=2000", "--epochs=2", "--trials=1", f"--path={tmp_path}"]) > 0.6
    )


@pytest.mark.release
def test_the_transformers_example(small_ray, tmp_path):
    import transformers

    script, folder = example("transformers_pbt.py"), tmp_path / "model"
    blank = transformers.GPT2Tokenizer()
    blank.train_new_from_iterator([script["topics"]["types"]], 300).save_pretrained(folder)
    shape = transformers.GPT2Config(vocab_size=300, n_embd=16, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(shape).save_pretrained(folder)

    options = [f"--model={folder}", "--population=1", f"--path={tmp_path / 'sweep'}"]
    experiment, model = script["main"](options)
    assert experiment.history["eval_loss"].diff().dropna().lt(0).tolist() == [True] * 3
    assert model.config.n_embd == 16
