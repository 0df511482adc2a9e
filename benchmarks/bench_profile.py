"""How far the profile's shares are from the truth, for known delays on two ranks.

The delays have known lengths, so the truth follows from them: a rank waits for as long as the slower one takes more.
"""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import timing  # noqa: F401  # for its environment
import torch

import safeddp

EPOCHS, STEPS, CASES = 3, 12, 4  # the last two for each rank and epoch
NONE = (0, 0)
# Each rank's seconds for loading a batch, for a step, for a validation case and for a save.
JOBS = {
    "healthy": (NONE, (0.1, 0.1), NONE, NONE),
    "input-bound": ((0.1, 0.1), (0.05, 0.05), NONE, NONE),
    "one rank's data": ((0, 0.1), (0.05, 0.05), NONE, NONE),
    "one rank's compute": (NONE, (0.05, 0.15), NONE, NONE),
    "uneven validation": (NONE, (0.1, 0.1), (0.3, 0.05), NONE),
    "slow saves": (NONE, (0.1, 0.1), NONE, (1, 0)),
    "all of them": ((0.02, 0.06), (0.1, 0.04), (0.1, 0.2), (0.5, 0)),
}


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.full([4], float(index))

    def __reduce__(self):
        time.sleep(self.seconds)
        return dict, ()


def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(100).sum()


def train(rank, delays, folder):
    load, step, case, save = (each[rank] for each in delays)
    model, loader = safeddp.prepare(torch.nn.Linear(4, 1)), safeddp.train_loader(Slow(load))
    model(torch.ones(4).to(safeddp.context().device)).sum().backward()  # the first step counts as set-up
    for _ in loader.epochs(EPOCHS):
        for batch in loader:
            loss = model(batch).sum()
            work(step)
            loss.backward()
        for _ in safeddp.eval_loader(range(2 * CASES)):
            work(case)
        safeddp.reduce(0)
        if save:
            torch.save({"state": Slow(save)}, Path(folder, "last.pt"))
        safeddp.reduce(0)


def truth(delays, rank):
    load, step, case, save = delays
    total = STEPS * max(map(sum, zip(load, step, strict=True))) + CASES * max(case) + max(save)
    own = {"data": STEPS * load[rank], "compute": STEPS * step[rank], "validation": CASES * case[rank]}
    own["saving"] = save[rank]
    return {column: seconds / total for column, seconds in {**own, "ranks": total - sum(own.values())}.items()}


def main():
    print("| Job | Largest error of a share, points | Verdicts |")
    for name, delays in JOBS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            safeddp.launch(train, (delays, folder), nprocs=2, profile=True, log_dir=folder)
            profile = json.loads(Path(folder, "profile.json").read_text())
        errors = [
            abs(each["seconds"][column] / sum(each["seconds"].values()) - share)
            for each in profile["ranks"]
            for column, share in truth(delays, each["rank"]).items()
        ]
        print(f"| {name} | {100 * max(errors):.1f} | {', '.join(each['cause'] for each in profile['verdicts'])} |")


if __name__ == "__main__":
    main()
