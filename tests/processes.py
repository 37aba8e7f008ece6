"""A pool of plain processes, forked from one that has imported torch. It starts in milliseconds."""

import gc
import multiprocessing
import traceback

import cloudpickle

from tune_sgd.pool import seating
from tune_sgd.pool.base import Pool
from tune_sgd.replica.failure import Failure

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    # One that cannot be imported, as Ray cannot on some GPU machines, is passed over.
    [
        "torch._dynamo",
        "pytest",
        "composer",
        "tune_sgd.pool.shipping",
        "tune_sgd.replica.process",
        "tune_sgd.replica.pytorch",
        __name__,
    ]
)


def serve(connection, worker_class, hook):
    gc.freeze()
    # As in a Ray worker, so that loader subprocesses are forks.
    multiprocessing.set_start_method("fork", force=True)
    from tune_sgd.replica.process import RankProcess

    if hook is not None:
        hook.open()()
    process = RankProcess(worker_class)
    while True:
        method, args = cloudpickle.loads(connection.recv_bytes())
        try:
            result = getattr(process, method)(*args)
        except Exception as error:
            result = Failure.of(error)
            traceback.clear_frames(error.__traceback__)
        connection.send_bytes(cloudpickle.dumps(result))
        if isinstance(result, Failure):
            process.leave()


class ProcessPool(Pool):
    def __init__(self, worker_class, settings, hook=None):
        self.settings = settings
        self._formed = False
        self._ranks = []
        for _ in range(settings.num_workers):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=serve, args=(theirs, worker_class, hook))
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def form(self, grow=True):
        if not self._formed:
            self.call("leave")
            gpu = "0" if self.settings.use_gpu else None
            hosts = [seating.Host("node", "", "", process.pid, gpu) for process, _ in self._ranks]
            seats = seating.seats(self.settings, hosts, [["0"]] * len(hosts))
            (port,) = self._each([("listen", (seats[0].address, 60))])
            self._each([("join", (seat.at_port(port),)) for seat in seats])
            self._formed = True
        return False

    def call(self, method, *args):
        return self._each([(method, args)] * len(self._ranks))

    def progress(self):
        return None

    def shutdown(self, force=False):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []

    def _each(self, calls):
        connections = [connection for _, connection in self._ranks[: len(calls)]]
        for connection, call in zip(connections, calls, strict=True):
            connection.send_bytes(cloudpickle.dumps(call))
        results = [cloudpickle.loads(connection.recv_bytes()) for connection in connections]
        failed = [(r.is_echo, rank) for rank, r in enumerate(results) if isinstance(r, Failure)]
        if failed:
            self._formed = False
            rank = min(failed)[1]
            raise results[rank].as_error(rank)
        return results
