"""An operator that has real faults on cue, and leaves proof of each."""

import os
import resource
import signal
import time
from pathlib import Path

from tune_sgd import TrainingOperator


class Faulty(TrainingOperator):
    """`config["faults"]` lists `(where, step, rank, what)`. Each happens once, across processes."""

    def fault(self, where):
        for number, (*cue, what) in enumerate(self.config.get("faults", ())):
            proof = Path(self.config["folder"], f"fired-{number}")
            if cue == [where, self.global_step, self.world_rank] and not proof.exists():
                proof.write_text(str(os.getpid()))
                FAULTS[what]()

    def compute_loss(self, batch):
        self.fault("train" if self.model.training else "validate")
        return super().compute_loss(batch)

    def state_dict(self):
        self.fault("save")
        return {}


def stuck_in_here():
    time.sleep(600)


def raise_error():
    raise ValueError("a fault in the user's code")


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "dawdle": lambda: time.sleep(1.5),
    "stick": stuck_in_here,
    "raise": raise_error,
}


def with_faults(folder, *faults, **config):
    config = {"folder": str(folder), "faults": list(faults), **config}
    return {"training_operator_cls": Faulty, "config": config}


def fired(folder):
    return len(list(Path(folder).glob("fired-*")))


def too_small():
    """A hook after which this process finds no room in shared memory."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
