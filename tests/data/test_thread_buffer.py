"""A train_loader whose batches are taken ahead of the loop, or out of order."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import Dataset, ThreadBuffer

import safeddp
from tests.helpers import caught_warnings, wait_until

pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def slowly(case):
    time.sleep(0.01)
    return case


def noisy(workers=0):
    cases = [np.array([float(index)]) for index in range(8)]
    return safeddp.train_loader(Dataset(cases, [T.RandGaussianNoise(1), slowly]), seed=0, num_workers=workers)


def run(wrap, workers):
    loader, log = noisy(workers), []
    batches = wrap(loader)
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    for _ in range(2):
        for batch in batches:
            for _ in range(4):  # as dropout draws, while the next sample loads
                log.append((torch.rand(1).item(), np.random.rand(), random.random()))
                time.sleep(0.005)
            log.append((batch.item(), loader.state_dict()))
    return log


@pytest.mark.parametrize("workers", [0, 1])
def test_a_thread_buffer_changes_neither_the_loops_draws_nor_the_samples_nor_the_position(protected, workers):
    expected = run(lambda loader: loader, workers)
    with caught_warnings() as caught:
        assert run(lambda loader: ThreadBuffer(loader, buffer_size=3), workers) == expected
    assert ["only MONAI's own are seeded" in each for each in caught] == [True] * (workers == 0)


def test_a_run_that_stops_inside_a_thread_buffer_loses_no_case(protected):
    expected, loader, seen = [batch.item() for batch in noisy()], noisy(1), []
    buffer = ThreadBuffer(loader, buffer_size=3)
    for batch in buffer:
        seen.append(batch.item())
        if len(seen) == 3:
            wait_until(buffer.buffer.full)
            break
    loader.load_state_dict(loader.state_dict())
    assert seen + [batch.item() for batch in buffer] == expected


def test_a_position_that_another_prefetcher_has_moved_earns_a_warning():
    loader = noisy(1)
    batches = iter(loader)
    with ThreadPoolExecutor(1) as thread, caught_warnings() as caught:
        thread.submit(next, batches).result()
        loader.state_dict()
    assert "prefetched count as done" in caught[0]


class FirstIsSlow(list):
    def __init__(self, mark):
        super().__init__(range(8))
        self.mark = mark

    def __getitem__(self, index):
        if index == 0:
            wait_until(self.mark.exists)  # the other worker may take long to start
            time.sleep(1)
        elif index == 3:
            self.mark.touch()
        return index


def test_batches_stay_in_order_so_that_a_resume_loses_no_case(tmp_path):
    options = {"shuffle": False, "num_workers": 2, "in_order": False}
    assert [int(each) for each in torch.utils.data.DataLoader(FirstIsSlow(tmp_path / "a"), **options)] != list(range(8))
    with caught_warnings() as caught:
        assert [int(each) for each in safeddp.train_loader(FirstIsSlow(tmp_path / "b"), **options)] == list(range(8))
    assert "in_order=False is ignored" in caught[0]
