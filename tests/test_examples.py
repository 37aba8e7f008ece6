import inspect
import re
import runpy
import subprocess
import sys
import textwrap

import pytest
from ray import cloudpickle

from tests.conftest import ROOT
from tune_sgd import load_experiment


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="example")


@pytest.mark.release
def test_the_sweep_of_creators(no_ray, tmp_path):
    demo = [sys.executable, ROOT / "examples" / "digits_sweep.py"]
    output = subprocess.run(
        demo, cwd=tmp_path, text=True, stdout=subprocess.PIPE, check=True
    ).stdout
    epochs = load_experiment(tmp_path / "results" / "digits").trials["epoch"]
    assert (epochs.sum(), epochs.min(), epochs.max()) == (100, 1, 20)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 95
    assert f"Report: {tmp_path}/results/digits/report.html" in output


@pytest.mark.release
def test_the_gan_learns_the_ring(no_actors):
    radii = example("gan.py")["main"]([])
    assert radii.mean() == pytest.approx(2, abs=0.3)
    assert radii.std() < 0.5


@pytest.mark.release
def test_the_text_classifier_learns(no_actors, tmp_path):
    transformers = pytest.importorskip("transformers")
    script = example("text_classifier.py")
    words = sorted({word for text in script["toy_reviews"]()["text"] for word in text.split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer(vocab={w: i for i, w in enumerate(vocabulary)})
    tokenizer.save_pretrained(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.BertConfig(vocab_size=len(vocabulary), num_hidden_layers=1, **shape)
    transformers.BertModel(config).save_pretrained(tmp_path)

    result = script["main"](["--model", str(tmp_path), "--lr", "0.01", "--steps", "100"])
    assert result["val_accuracy"] > 0.9
    assert result["lr"] == pytest.approx(0.01 / 90)


@pytest.fixture
def fashion_folder(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    if not (folder := example("fashion_mnist.py")["DEBIAN_FOLDER"]).is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return folder


def test_the_docs_show_the_loop_as_a_small_change_to_a_script_that_runs(fashion_folder, capsys):
    block = (ROOT / "docs" / "loop.rst").read_text().split(":: diff\n\n")[1].split("\n\n")[0]
    lines, script = textwrap.dedent(block).splitlines(), example("own_loop.py")
    before, after = ("".join(f"{x[1:]}\n" for x in lines if x[0] != sign) for sign in "+-")
    assert after == inspect.getsource(script["train"])
    assert sum(line[0] == "+" for line in lines) <= 8
    exec(before, script)
    config = {"folder": fashion_folder, "samples": 1000, "epochs": 1, "batch_size": 20}
    script["train"](config | {"lr": 0.01, "dropout": 0})
    assert float(capsys.readouterr().out) > 0.5


@pytest.mark.release
def test_the_own_loop_under_pbt(small_ray, tmp_path, fashion_folder):
    options = ["--population=2", "--epochs=3", "--samples=4000", f"--storage={tmp_path}"]
    script = example("own_loop.py")
    # This Ray was not started from the examples' folder, so its workers cannot import from there.
    cloudpickle.register_pickle_by_value(script["fashion_mnist"])
    assert script["main"](options) > 0.6


def test_the_pbt_example_names_the_data_that_it_lacks(tmp_path, fashion_folder):
    script = example("fashion_pbt.py")
    with pytest.raises(SystemExit, match="lacks train-images"):
        script["main"]([f"--data={tmp_path}"])
