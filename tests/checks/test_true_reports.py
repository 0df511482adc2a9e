"""Right programs get no finding, and torch's errors get their cause."""

import random
import re
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from monai.data import Dataset, MetaTensor, ThreadDataLoader
from monai.inferers import sliding_window_inference
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import safeddp
from safeddp.diagnostics.desync import reports
from safeddp.diagnostics.desync.reports import Call
from safeddp.distributed import ranks
from safeddp.utils import stacks
from safeddp.utils.messages import line_of
from tests.checks.programs import WRAPS, Net, batch, only, rank, sgd, train
from tests.helpers import caught_warnings, run_python

pytestmark = pytest.mark.internals


def test_a_frame_with_no_line_number_is_described(monkeypatch):
    real = stacks._READERS[1]
    monkeypatch.setattr(stacks, "_READERS", (stacks._READERS[0], partial(lambda frame: (None, *real(frame)[1:]))))
    frame = stacks.innermost_frame(threading.get_ident())
    assert re.fullmatch(r"test_true_reports.py in test_a_frame\w+", line_of(frame))
    assert "test_a_frame_with_no_line" in reports.stack_of(frame)


def revokes_its_gradients():
    """As a CUDA graph does with the outputs of its warm-up."""
    model, given = safeddp.prepare(Net()), []

    def keep(gradient):
        given.append(gradient)

    for each in model.parameters():
        each.register_hook(keep)
    optimizer = sgd(model)
    for step in range(7):
        train(model, optimizer, [batch(step)])
        optimizer.zero_grad()
        while given:
            torch._C._set_storage_data_ptr_access_error_msg(given.pop().untyped_storage()._cdata, "overwritten")


class RandomCases(torch.utils.data.Dataset):
    def __init__(self):
        self.files, self.random = [f"case{index}.nii" for index in range(64)], random.Random(rank())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, _):
        return torch.full((4,), self.random.randrange(64) / 64)


def draws_its_cases_at_random():
    train(model := safeddp.prepare(Net()), sgd(model), DataLoader(RandomCases(), batch_size=2))


def has_a_mask():
    net = nn.Linear(4, 4)
    net.bias.data[1] = -torch.inf
    model = safeddp.prepare(net)
    model(batch(0) * torch.nan).softmax(1).sum().backward()  # a bad step, which is dropped
    train(lambda x: model(x).softmax(1), sgd(model))


def fetches_its_micro_batches_first():
    model, cases = DistributedDataParallel(Net()), torch.linspace(0, 1, 36).view(9, 4)
    model.eval().train()
    train(model, sgd(model), list(DataLoader(cases, sampler=DistributedSampler(cases))))


class Patches(torch.utils.data.Dataset):
    def __init__(self):
        self.volumes, self.waiting = torch.linspace(0, 1, 144).view(9, 16), []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if not self.waiting:
            loader = DataLoader(self.volumes, sampler=DistributedSampler(self.volumes))
            self.waiting = [patch for volume in loader for patch in volume.view(4, 4)]
        return self.waiting.pop()


def trains_from_a_patch_queue():
    nn.Linear(4, 4).eval()  # a teacher
    train(model := DistributedDataParallel(Net()), sgd(model), DataLoader(Patches(), batch_size=2))


def trains_from_a_queue_with_no_loader():
    patches = Patches()
    train(model := DistributedDataParallel(Net()), sgd(model), (patches[index][None] for index in range(20)))


@pytest.mark.parametrize(
    "program",
    [
        revokes_its_gradients,
        draws_its_cases_at_random,
        has_a_mask,
        fetches_its_micro_batches_first,
        trains_from_a_patch_queue,
        trains_from_a_queue_with_no_loader,
    ],
)
def test_a_right_program_gets_no_finding(two_ranks, program):
    def run():
        with caught_warnings() as caught:
            program()
        return caught

    assert (two_ranks(run), two_ranks.findings) == ([[], []], [])


def leaves_a_layer_out():
    net = Net()
    net.spare = nn.Linear(2, 2)
    model = WRAPS["stock"](net)
    with pytest.raises(RuntimeError, match="Expected to have finished reduction") as error:
        train(model, sgd(model))
    return str(error.value)


def test_a_parameter_with_no_gradient_is_named_under_stock_ddp(two_ranks):
    texts = [*two_ranks(leaves_a_layer_out), only(two_ranks, "replica_check").text]
    for text in texts:
        assert "got no gradient in the last step: " in text
        assert ("spare.weight" in text, "find_unused_parameters=True" in text.splitlines()[-1]) == (True, True)


def runs_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def out_of_memory_in(where):
    def load(name):
        image = torch.ones(1, 8, 6 + int(name[4]))
        return image if where == "training" else MetaTensor(image, meta={"filename_or_obj": name})

    cases = Dataset([f"case{index}.nii" for index in range(4)], load)
    with pytest.raises(torch.OutOfMemoryError) as error, torch.set_grad_enabled(where == "training"):
        for index, image in enumerate(
            (ThreadDataLoader if where == "windows" else DataLoader)(cases, batch_size=1)
            if where != "evaluation"
            else safeddp.eval_loader(cases)
        ):
            time.sleep(0.05)  # for a thread to get ahead
            if index == 1:
                sliding_window_inference(image, 4, 1, runs_out) if where == "windows" else runs_out()
    (observer := ranks.session().checks.observer).emit("job_fails", error.value)
    assert not observer.failed
    return str(error.value)


@pytest.mark.parametrize(
    ("where", "remedy"), [("training", "accumulate"), ("evaluation", "no_grad"), ("windows", "device='cpu'")]
)
def test_out_of_memory_names_the_case_its_shape_and_one_remedy(two_ranks, where, remedy):
    text = two_ranks(out_of_memory_in, where)[0]
    assert "on rank 0, the GPU ran out of memory. Its latest batch had case1.nii, and was of shape [1, 1, 8, 7]" in text
    assert [each for each in ("accumulate", "no_grad", "device='cpu'") if each in text] == [remedy]


class TooLarge(nn.Module):
    forward = runs_out


def infers_from_a_list():
    list(DataLoader(["train1.nii"]))
    with pytest.raises(torch.OutOfMemoryError) as error:
        TooLarge().train(False)(torch.ones(1))
    ranks.session().checks.observer.emit("job_fails", error.value)
    return str(error.value)


def test_out_of_memory_outside_a_loader_names_no_earlier_batch(two_ranks):
    assert "the GPU ran out of memory. Evaluate under" in two_ranks(infers_from_a_list)[0]


def test_reports_give_only_the_advice_that_fits():
    forward, backward = Call("broadcast", line="a", through="__call__"), Call("all_reduce", through="backward")
    norm = forward._replace(line=f"a{reports.IN_BATCH_NORM} encoder.1")
    assert reports.SKIPPED not in reports.likely_fix([forward, Call("barrier")])
    assert reports.BATCH_NORM not in reports.likely_fix([forward, backward])
    assert all(each in reports.likely_fix([norm, backward]) for each in (reports.BATCH_NORM, reports.SKIPPED))


def sees_its_bag_in_chunks(rank, cure):
    encoder, head = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False), nn.Linear(4, 1)
    model = safeddp.prepare(nn.ModuleDict({"encoder": encoder, "head": head}), sync_batchnorm=cure != "no sync")
    encoder.train(cure != "eval")
    with torch.no_grad():
        features = torch.cat([model.encoder(tiles) for tiles in torch.rand(8 + 8 * rank, 4).split(8)])
    dist.all_reduce(features.sum())


@pytest.mark.parametrize("cure", ["eval", "no sync"])
def test_the_advice_on_batch_norm_works(two_ranks, cure):
    assert two_ranks(lambda: sees_its_bag_in_chunks(rank(), cure)) == [None, None]


def aggregates_in_a_handler(rank):
    from ignite.engine import Engine
    from monai.handlers import MetricsSaver

    trainer = Engine(lambda engine, batch: None)
    saver = MetricsSaver(".", summary_ops="*", metric_details="*", batch_transform=lambda _: [{"filename_or_obj": "a"}])
    if rank == 0:
        saver.attach(trainer)
    trainer.run([0])


def saves_after_leaving(rank):
    dist.destroy_process_group()
    torch.save({}, f"own{rank}.pt")
    torch.save({}, "last.pt")


JOBS = SimpleNamespace(
    chunks=lambda rank: sees_its_bag_in_chunks(rank, None),
    handler=aggregates_in_a_handler,
    saves=saves_after_leaving,
    memory=runs_out,
)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, forking):
    with forking("monai"):
        status, output = run_python("-m", __name__, cwd=tmp_path_factory.mktemp("reports"))
    assert status == 0, output
    return dict(each.split("\n", 1) for each in output.split("JOB ")[1:])


def test_a_desync_in_batch_norm_names_the_layer_and_only_its_cure(outputs):
    assert re.search(r"rank 1 .*in the synchronized batch norm encoder.1, under no_grad", outputs["chunks"])
    assert outputs["chunks"].rstrip().endswith(f"\n{reports.BATCH_NORM}")


def test_an_engines_handler_is_named(outputs):
    assert re.search(r"rank 0 .* in aggregates_in_a_handler, through MetricsSaver +trainer.run", outputs["handler"])
    assert "attach it on all ranks" in outputs["handler"]


def test_ranks_that_save_one_file_after_destroying_the_group_are_seen(outputs):
    assert set(re.findall(r"ranks 0-1 write the same file with torch.save, (\S+),", outputs["saves"])) == {"last.pt"}


def test_launch_raises_the_advice_on_memory(outputs):
    assert "the GPU ran out of memory. Use smaller patches" in outputs["memory"]


if __name__ == "__main__":
    for name, job in vars(JOBS).items():
        print(f"JOB {name}", flush=True)
        try:
            safeddp.launch(job, nprocs=2, timeout=60)
        except safeddp.SafeDDPError as error:
            print(error, flush=True)
