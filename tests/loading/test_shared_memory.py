"""Batches from a loader subprocess come in memory that a kill cannot leave behind."""

import errno
import os
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.toys import Stream
from tune_sgd.data.loader import loader_for
from tune_sgd.data.splitting import Cursor
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.settings.groups import DataSettings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm and /proc")
ROWS = torch.arange(48.0).view(12, 4)


def batches_of(dataset, batch_size=4, **options):
    data = DataLoader(dataset, batch_size, num_workers=1, **options)
    alone = Communicator(0, 1, torch.device("cpu"), "gloo")
    loader = loader_for(data, "test", DataSettings(), {}, alone)
    return [local.batch for local in loader.read(0, Cursor())]


def file_of(tensor):
    """The name that the kernel remembers for the file behind a tensor. '#inode' if it had none."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *fields = line.split()
        start, stop = (int(address, 16) for address in addresses.split("-"))
        if start <= tensor.data_ptr() < stop:
            return fields[4]


def shifted(rows):
    batch = torch.tensor([row.tolist() for row in rows])
    return [batch[:, :-1], batch[:, 1:]]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (TensorDataset(ROWS, ROWS.long()), {}),
        ([(row, 7) for row in ROWS], {}),
        (list(ROWS), {"collate_fn": shifted}),
        (Stream([(row, row.bfloat16()) for row in ROWS]), {}),
    ],
    ids=["tensors", "default_collate", "views", "stream"],
)
def test_a_batch_never_had_a_name(dataset, options):
    batches = batches_of(dataset, **options)
    for batch, plain in zip(batches, DataLoader(dataset, 4, **options), strict=True):
        torch.testing.assert_close(batch, plain, rtol=0, atol=0, check_stride=True)
        assert [file_of(tensor)[:10] for tensor in batch] == ["/dev/shm/#"] * 2


def test_so_it_is_with_any_loader_in_a_replica(trainer):
    def files():
        loaders = [DataLoader(ROWS, 4, num_workers=1, collate_fn=how) for how in (None, shifted)]
        return {file_of(batch[0])[:10] for loader in loaders for batch in loader}

    assert trainer(1).apply_all_workers(files) == [{"/dev/shm/#"}]


def test_a_replicas_own_tensors_are_still_shared_when_sent(trainer):
    def sent_then_changed():
        mine = torch.zeros(1)
        theirs = ForkingPickler.loads(ForkingPickler.dumps(mine))
        mine += 1
        return theirs.item()

    assert trainer(1).apply_all_workers(sent_then_changed) == [1]


def test_views_of_one_tensor_still_share_it():
    inputs, target = batches_of(list(ROWS), collate_fn=shifted)[0]
    target[0, 0] = -1
    assert inputs[0, 1] == -1


def test_empty_tensors_pass():
    (batch,) = batches_of([(torch.empty(0), 1)] * 4)
    assert batch[0].shape == (4, 0)


def test_a_tensor_behind_every_batch_is_not_copied_for_each():
    class Slices:
        rows = ROWS.clone()

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.rows[2 * index : 2 * index + 2]

    batches = batches_of(Slices(), None)
    assert torch.equal(torch.cat(batches), ROWS)
    assert len({file_of(batch) for batch in batches}) <= 2


def test_a_full_folder_is_named_with_the_fix(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(RuntimeError, match=r"/dev/shm cannot hold a batch's 64 bytes.*--shm-size"):
        batches_of(TensorDataset(ROWS))
