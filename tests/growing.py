"""Trials that grow on plain processes. The idle workers and the iterations' times are scripted."""

from tests.quick_trainer import processes
from tests.trials import Trials
from tune_sgd.pool.growth import Growth
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.session import Session


class Lender(processes.ProcessLauncher):
    idle = 0

    def __init__(self, settings):
        super().__init__(settings)
        self.lent = []

    def may_borrow(self, held, placement, patience_s, settle):
        return self.idle

    def borrow(self, slot):
        self.lent.append(super().borrow(slot))
        return self.lent[-1]

    @property
    def out(self):
        return sum(handle._process.is_alive() for handle in self.lent)


class Growing(Trials):
    """An iteration passes for an hour over the workers, unless `seconds` says otherwise."""

    seconds = staticmethod(lambda size: 3600 / size)

    def start(self, spec):
        self.lender = Lender(spec.pool)
        self.session = Session(Pool(self.lender, spec), spec)
        self.growth = Growth(self.session)
        return self

    def sizes(self, *idle):
        """One iteration for each number of idle workers."""
        self.results = []
        for self.lender.idle in idle:
            self.results.append(self.growth.iterate())
        return [row["num_workers"] for row in self.results]

    def close(self):
        if self.session:
            super().close()
            self.growth.end()
