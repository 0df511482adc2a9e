"""A small training program with known delays, and its profile on a pool's ranks."""

import json
import sys
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from monai import transforms as T
from monai.data import Dataset, ThreadDataLoader
from torch import nn

import safeddp
from safeddp.diagnostics.profiler import stopwatch
from safeddp.diagnostics.profiler.step_timing import StepTiming
from safeddp.distributed import ranks
from safeddp.patching import protections
from tests.checks.programs import rank, sgd


def pause(seconds):
    """One number for all ranks, or one for each."""
    time.sleep(seconds[rank()] if isinstance(seconds, tuple) else seconds)


def work(seconds):
    """The same with a busy CPU."""
    end = time.monotonic() + (seconds[rank()] if isinstance(seconds, tuple) else seconds)
    while time.monotonic() < end:
        torch.ones(100).sum()


class SlowLoad(T.Transform):
    def __init__(self, seconds):
        self.seconds = seconds[rank()] if isinstance(seconds, tuple) else seconds

    def __call__(self, name):
        time.sleep(self.seconds * (4 if name == "case3.nii" else 1))
        return torch.ones(2, 4)


class SlowAugment(T.RandomizableTransform):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def __call__(self, image):
        time.sleep(self.seconds)
        return image


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return dict, ()


def program(folder, load=0, augment=0, compute=0.01, validate=0, save=0, start=0, epochs=2, kind="plain", **options):
    cases = Dataset([f"case{index}.nii" for index in range(12)], T.Compose([SlowLoad(load), SlowAugment(augment)]))
    if options.get("num_workers"):
        options.update(multiprocessing_context="fork", worker_init_fn=lambda _: time.sleep(start))
    if kind == "threaded":
        loader = ThreadDataLoader(cases, sampler=range(rank(), 12, 2), **options)
    else:
        loader = safeddp.train_loader(cases, 1, **options)
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(2) if "norm" in kind else nn.Identity())
    model = nn.parallel.DistributedDataParallel(layers) if kind == "stock norm" else safeddp.prepare(layers)
    optimizer = sgd(model)
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            output = model(batch)
            work(compute)
            if kind == "logs its loss":
                dist.all_reduce(output.detach().sum())
            output.square().mean().backward()
            optimizer.step()
        for batch in safeddp.eval_loader(torch.ones(8, 2, 4)) if validate else ():
            with torch.no_grad():
                model(batch)
            work(validate)
        if save and rank() == 0:
            torch.save({"weights": SlowToSave(save)}, folder / "last.pt")
    dist.barrier()


def on_a_fake_clock(function, *args):
    """Only the script's sleeps take time, and none that is real."""
    now, real_sleep = [0.0], time.sleep

    def sleep(seconds):
        if sys._getframe(1).f_globals["__name__"].startswith("tests."):
            now[0] += seconds
        else:
            real_sleep(seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", sleep)
        for module in time, stopwatch:
            patch.setattr(module, "perf_counter", lambda: now[0])
        return function(*args)


def profiled(function, *args, **kwargs):
    """On a pool's rank, time a call as a job of its own. Rank 0 returns the profile's text and data."""
    session = ranks.session()
    protections.undo("step_timing")
    protections.apply("step_timing", lambda patch: StepTiming.install(patch, session.checks))
    session.switch_on(replace(session.options, profile=True))
    function(*args, **kwargs)
    assert session.checks.observer.is_on and not session.checks.observer.failed, "a check has failed"
    session.checks.stop(is_clean=True)
    profile, session.job.wants_profile = session.job.profile, False
    session.job.keep_profile(None)
    protections.undo("step_timing")
    protections.apply("step_timing", lambda patch: StepTiming.install(patch, session.checks))
    return profile and (profile.text, json.loads(profile.data))
