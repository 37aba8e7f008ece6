"""Scripts with no line changed, against the same scripts run by Python or torchrun."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.conftest import ROOT, is_alive, wait_until
from tests.script.conftest import Scripts
from tune_sgd import SettingsError
from tune_sgd.script.command import DEFAULT

EXAMPLES = ROOT / "examples" / "script"
KINDS = Path(__file__).with_name("kinds")
PRINTS = {"metrics": {"loss": r"[lL]oss[:=] ?([\d.]+)"}}


def copy(scripts, source):
    ignored = shutil.ignore_patterns("results", "data", "__pycache__")
    shutil.copytree(source, scripts.working, dirs_exist_ok=True, ignore=ignored)


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "results" not in path.parts)
    return {path: path.read_bytes() for path in found}


def made_up_digits(folder):
    folder.mkdir()
    torch.save((torch.rand(600, 64), torch.randint(10, (600,))), folder / "digits.pt")


def test_an_argparse_script_prints_what_it_does_alone_and_leaves_the_users_files(scripts):
    copy(scripts, EXAMPLES)
    made_up_digits(scripts.working.parent / "data")
    (scripts.working / "model.pt").write_bytes(bytes(1 << 19))
    before = files_in(scripts.working.parent)
    config = {"data": "../data", "epochs": 3, "lr": 0.01, "loader-workers": 2}
    losses = scripts.start(None, config, **PRINTS).values()
    assert files_in(scripts.working.parent) == before
    assert {path.name for path in scripts.folder.glob("[!.]*")} == {"model.pt", "stdout.log"}
    command = (scripts.folder / ".tune_sgd_command").read_text()
    alone = subprocess.check_output(command, shell=True, cwd=scripts.working, text=True)
    assert alone == (scripts.folder / "stdout.log").read_text()
    assert losses == [float(each) for each in re.findall(r"loss: (.*)", alone)]
    ours, its = (torch.load(each / "model.pt") for each in (scripts.folder, scripts.working))
    torch.testing.assert_close(ours, its, rtol=0, atol=0)


def test_ddp_gives_the_very_numbers_of_torchrun(pair):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    copy(pair, EXAMPLES)
    made_up_digits(pair.working / "data")
    rows = pair.start(None, {"epochs": 3}, "val/loss", program="train_ddp.py").rows()
    command = (pair.folder / ".tune_sgd_command").read_text()
    assert "torch.distributed.run --standalone --nproc-per-node=2 train_ddp.py" in command
    command = command.replace("--standalone", "--standalone --local-addr=127.0.0.1")
    subprocess.run(command, shell=True, cwd=pair.working, check=True)
    events = EventAccumulator(str(pair.working / "runs")).Reload()
    for key in ("val/loss", "val/accuracy"):
        assert [row[key] for row in rows] == [each.value for each in events.Scalars(key)]
    assert list(pair.folder.glob("runs/events.out.*"))
    assert [row["global_step"] for row in rows] == [rows[0]["global_step"] * n for n in (1, 2, 3)]


def test_hydra_takes_overrides_and_writes_its_outputs_to_the_trial(scripts):
    pytest.importorskip("hydra")
    copy(scripts, KINDS)
    settings = {"program": "with_hydra.py", "command": [*DEFAULT[:-1], "${args_no_hyphens}"]}
    losses = scripts.start(None, {"optimizer": {"lr": 0.499}}, **settings, **PRINTS).values()
    assert losses == pytest.approx([4e-6, 1.6e-11], rel=0.1)
    assert list(scripts.folder.glob("outputs/*/*/with_hydra.log"))
    assert not (scripts.working / "outputs").exists()


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandb_holds_the_config_and_its_logs_are_the_results(scripts, mode):
    pytest.importorskip("wandb")
    copy(scripts, KINDS)
    command = ["${env}", f"WANDB_MODE={mode}", *DEFAULT[1:]]
    rows = scripts.start(
        None, {"lr": 0.25}, "val.loss", program="with_wandb.py", command=command
    ).rows()
    assert [(row["epoch"], row["val.loss"]) for row in rows[:2]] == [(0, 0.25), (1, 0.0625)]
    assert rows[-1]["test_loss"] == 7
    assert "WANDB_SWEEP_PARAM_PATH" in (scripts.folder / ".tune_sgd_command").read_text()


@pytest.mark.frameworks
def test_lightning_logs_each_epoch_as_one_row(scripts):
    copy(scripts, KINDS)
    rows = scripts.start(None, {"lr": 0.25}, "val_loss", program="with_lightning.py").rows()
    assert [(row["val_loss"], row["val_weight"]) for row in rows] == [(0.25, 0.5), (0.0625, 0.75)]
    assert list(scripts.folder.glob("lightning_logs/version_0/checkpoints/*.ckpt"))


@pytest.mark.frameworks
def test_transformers_needs_no_pattern(pair):
    copy(pair, KINDS)
    config = {"output_dir": "out", "optim": "sgd", "learning_rate": 0.25, "max_grad_norm": 0}
    config |= {"lr_scheduler_type": "constant", "num_train_epochs": 2, "eval_strategy": "epoch"}
    config |= {"use_cpu": True, "ddp_backend": "gloo"}
    pair.start(None, config, "eval_loss", program="with_transformers.py")
    assert pair.values("eval_loss") == [0.25, 0.0625]
    assert (pair.folder / "out" / "model.safetensors").exists()


COUNTING = """
    import atexit, os, subprocess, sys, time, tune_sgd
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("pids", os.getpid(), child.pid)
    atexit.register(print, "tidied up")
    for epoch in range(1, 9):
        print("began", epoch)
        tune_sgd.report(loss=1 / epoch)
"""


def pids_of(scripts):
    return list(map(int, (scripts.folder / "stdout.log").read_text().split()[1:3]))


def test_a_stopped_script_wastes_no_epoch_and_leaves_no_process(scripts):
    assert [row["loss"] for row in scripts.start(COUNTING).rows(2)] == [1, 0.5]
    assert all(map(psutil.pid_exists, pids_of(scripts)))
    scripts.stop()
    assert not any(map(psutil.pid_exists, pids_of(scripts)))
    assert (scripts.folder / "stdout.log").read_text().endswith("began 2\ntidied up\n")


def test_a_killed_replica_leaves_no_process(trials, tmp_path):
    scripts = Scripts(trials, 1, tmp_path).start(COUNTING)
    scripts.rows(1)
    server = psutil.Process(pids_of(scripts)[0]).parent()
    os.kill(trials.on_ranks(os.getpid)[0], signal.SIGKILL)
    assert wait_until(lambda: not any(map(psutil.pid_exists, pids_of(scripts))))
    assert wait_until(lambda: not is_alive(server))


def test_an_interrupted_script_runs_again_and_no_result_counts_twice(scripts):
    source = "import torch, tune_sgd\nfor _ in range(4): tune_sgd.report(loss=torch.rand(1))"
    unbroken = scripts.start(source).values()
    scripts.start().rows(2)
    assert scripts.start(saved=scripts.trials.save()).values() == unbroken[2:]


def test_nothing_survives_from_one_trial_to_the_next(scripts):
    source = """
        import os, torch, tune_sgd
        marks = hasattr(torch, "mark"), "MARK" in os.environ, os.path.exists("mark")
        tune_sgd.report(loss=sum(marks))
        torch.mark = os.environ["MARK"] = "1"
        open("mark", "w")
    """
    assert scripts.start(source).values() + scripts.start().values() == [0, 0]


def test_a_value_reaches_the_script_as_that_text(scripts):
    config = {"a": "two words", "b": "$(touch x) `y` ${trial_dir}", "c": 'it\'s "é"', "d": True}
    source = "import json, sys\njson.dump(sys.argv[1:], open('argv', 'w'))\nprint('loss: 1')"
    scripts.start(source, config, **PRINTS).values()
    assert json.loads((scripts.folder / "argv").read_text()) == [
        f"--{k}={v}" for k, v in config.items()
    ]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "print('so far')\n1 / 0",
            r"(?s)status 1.*so far.*project/train.py\", line 2.*ZeroDivision",
        ),
        ("import sys; sys.exit('no data')", r"(?s)ended with status 1.*no data"),
        ("import os; os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("print('hello')", r"(?s)\['loss'\] is logged.*no number.*hello"),
        ("import tune_sgd; tune_sgd.report(los=1)", r"Did you mean \['los'\]"),
        ("import time; time.sleep(600)", r"(?s)stuck.*timeout_s=2.*train.py\", line 1"),
    ],
)
def test_a_failure_names_its_cause_and_shows_the_end_of_the_output(scripts, source, words):
    failure = scripts.start(source, timeout_s=2).failure()
    assert re.search(words, failure), failure


def test_results_before_a_crash_or_an_exit_are_kept(scripts):
    source = "import sys\nprint('loss: 2')\nprint('loss: 1')\nsys.exit(int(sys.argv[1][-1]))"
    assert scripts.start(source, {"status": 0}, **PRINTS).values() == [2, 1]
    assert [row.get("loss") for row in scripts.start(None, {"status": 3}, **PRINTS).rows()] == [
        2,
        1,
        None,
    ]


def test_much_output_and_progress_bars_hide_no_result(scripts):
    source = """
        import sys, tqdm
        for epoch in range(2):
            for n in (bar := tqdm.trange(100_000, mininterval=0.01)):
                print("line", n)
            sys.stderr.write("\\rloss: 9 so far\\r")
            sys.stdout.buffer.write(b"\\xff\\n")
            print(f"\\x1b[32mloss: {epoch}\\x1b[0m")
    """
    assert scripts.start(source, **PRINTS).values() == [0, 1]
    assert (scripts.folder / "stdout.log").read_bytes().count(b"line ") == 200_000


def test_nan_is_divergence_unless_a_loss_beside_it_is_finite(scripts):
    source = """
        print("loss: nan")
        print('[tune-metric]: {"train_loss": 1, "loss": NaN}')
    """
    first, second = scripts.start(source, **PRINTS).rows()
    assert (first["diverged"], first["loss"]) == (True, 1e30)
    assert not second["diverged"]
    assert math.isnan(second["loss"])


def test_another_program_is_run_as_it_is(scripts):
    (scripts.working / "run.sh").write_text('echo "loss: ${1#--x=}"; echo "loss: 1"; echo a > out')
    scripts.start(
        None, {"x": 5}, program="run.sh", command=["sh", "${program}", "${args}"], **PRINTS
    )
    assert scripts.values() == [5, 1]
    assert (scripts.folder / "out").exists()


JOINING = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank():
        {}
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("1 / 0", r"(?s)on rank 1.*stdout.rank1.log.*ZeroDivisionError"),
        ("time.sleep(600)", r"(?s)stuck.*rank1.log.*train.py\", line 5"),
    ],
)
def test_the_rank_that_fails_or_hangs_is_shown(pair, line, words):
    failure = pair.start(JOINING.format(line), timeout_s=4).failure()
    assert re.search(words, failure), failure


def test_several_workers_need_a_script_that_joins_them(pair):
    with pytest.raises(SettingsError, match="joins no process group"):
        pair.start("print('loss: 1')", **PRINTS).trials.session.change(lambda r: r.iterate())


def test_every_way_to_write_lands_in_the_trials_folder_or_a_shared_one(scripts):
    for name in (
        "large/deep/kept",
        "gone/file",
        "old",
        "small/log",
        *map("large/{}".format, range(300)),
    ):
        (path := scripts.working / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine " * (1 if name != "old" else 1 << 17))
    source = """
        import os, pathlib, shutil, subprocess, numpy, tune_sgd
        seen = sum(len(files) for _, _, files in os.walk("large"))
        open("large/deep/kept", "a").write("more")
        numpy.save("large/cache.npy", [1])
        assert sum(len(files) for _, _, files in os.walk("large")) == seen + 1
        subprocess.run("echo more >> small/log", shell=True)
        shutil.rmtree("gone")
        os.rename("old", "new")
        open("new", "a").write("more")
        (pathlib.Path(__file__).resolve().parent / "beside").write_text("new")
        open("results/mine.txt", "w")
        open("downloads/file", "w")
        os.mkdir("../above")
        tune_sgd.report(loss=seen)
    """
    scripts.start(source, shared=["downloads"])
    before = files_in(scripts.working)
    assert scripts.values() == [301]
    assert files_in(scripts.working) == before | {scripts.working / "downloads/file": b""}
    assert (scripts.working.parent / "above").is_dir()
    made = {
        str(p.relative_to(scripts.folder)) for p in scripts.folder.rglob("[!.]*") if p.is_file()
    }
    own = {"large/deep/kept", "large/cache.npy", "small/log", "new", "beside", "results/mine.txt"}
    assert made == own | {"stdout.log"}
    assert (scripts.folder / "large/deep/kept").read_text() == "mine more"


def test_report_does_nothing_outside_a_trial():
    code = "import sys, tune_sgd; tune_sgd.report(loss=1); assert 'torch' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", code]) == b""
