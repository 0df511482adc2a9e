"""Several NCCL ranks give one process's results, and a step never makes the host wait."""

import copy
import re
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor
from monai.metrics import DiceMetric
from monai.utils import get_dist_device
from sklearn.metrics import f1_score
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import safeddp
from tests.gpu.probes import host_waits, keep_gpu_busy
from tests.model.test_batchnorm import second_derivatives

pytestmark = [pytest.mark.gpu, pytest.mark.internals]
TORCH_CONVERTER = nn.SyncBatchNorm.convert_sync_batchnorm
TOLERANCES = {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def network(**options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3, **options), nn.ReLU(inplace=True), nn.Conv2d(3, 2, 1))


def compare_with_one_process(rank, sizes, dtype, layout=torch.contiguous_format, **options):
    """The right answer comes from the CPU, in float64. Half precision is by autocast."""
    alone, is_half = network(**options).double(), dtype != torch.float64
    model = safeddp.prepare(copy.deepcopy(alone).to(torch.float32 if is_half else dtype, memory_format=layout))
    for _ in range(2):
        batch = torch.randn(sum(sizes), 1, 4, 4).double()
        own = batch.split(sizes)[rank].to(model.module[0].weight.dtype)
        with torch.autocast("cuda", dtype, enabled=True) if is_half else torch.enable_grad():
            expected, output = alone(batch), model(MetaTensor(own))
        (expected.square().sum() / batch.numel()).backward()
        (output.double().square().sum() * len(sizes) / batch.numel()).backward()  # DDP averages
    assert output.dtype == dtype
    assert_close(
        (safeddp.gather(output), [each.grad for each in model.parameters()], list(model.buffers())),
        (expected, [each.grad for each in alone.parameters()], list(alone.buffers())),
        atol=TOLERANCES[dtype],
        rtol=TOLERANCES[dtype],
        check_device=False,
        check_dtype=False,
        msg=lambda text: f"{sizes}, {dtype}, {layout}, {options}: {text}",
    )


def batch_norms(rank):
    cases = 0
    for sizes in [[2, 2, 2], [1, 4, 2], [0, 3, 0]]:
        sizes = sizes[: dist.get_world_size()]
        for dtype in TOLERANCES:
            for options in [{}, {"track_running_stats": False, "affine": False}, {"momentum": None}]:
                compare_with_one_process(rank, sizes, dtype, **options)
                cases += 1
        compare_with_one_process(rank, sizes, torch.float64, torch.channels_last)
    return cases


@pytest.mark.parametrize("gpus", [3], indirect=True)
def test_batch_norm_equals_one_process_with_uneven_and_empty_ranks_and_under_autocast(gpus):
    assert gpus.on_ranks(batch_norms, size=3) == [27] * 3


def test_batch_norm_on_gloo_ranks_that_share_a_gpu(one_gpu):
    assert one_gpu.on_ranks(compare_with_one_process, [0, 3], torch.float16, backend="gloo") == [None] * 2


def half_models(rank):
    torch.manual_seed(0)
    batch = torch.randn(2, 1, 300, 300)  # more values for each rank than float16 can count
    expected, own = nn.BatchNorm2d(1)(batch)[rank], batch[rank, None].half().cuda()
    ours, stock = safeddp.prepare(nn.BatchNorm2d(1).half()), nn.SyncBatchNorm(1).half().cuda()
    errors = [(each(own)[0].cpu() - expected).abs().max().item() for each in (ours, stock)]
    before = copy.deepcopy(ours.state_dict())
    ours(own * (torch.inf if rank else 1))
    assert_close(ours.state_dict(), before, atol=0, rtol=0)
    return errors, ours.module.running_var.item()


def test_a_float16_model_does_not_overflow_where_torchs_layer_does(gpus):
    for (ours, stock), variance in gpus.on_ranks(half_models):
        assert (ours < 1e-2, stock < 1e-2, variance) == (True, False, pytest.approx(1, abs=1e-2))


def test_a_second_derivative_is_an_error(gpus):
    for messages in gpus.on_ranks(lambda rank: second_derivatives()):
        assert ["no second derivative" in each for each in messages] == [True] * 3


def waits_in_a_step(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(13):  # DDP times its first ten, and waits for that
        with host_waits() as found:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    return found[0]


def count_waits(rank):
    batch, device = torch.randn(2, 1, 4, 4).pin_memory(), safeddp.context().device
    stock = [network().cuda(), TORCH_CONVERTER(network().cuda())]
    ddp, synced = (DistributedDataParallel(each, device_ids=[device]) for each in stock)
    ours = [safeddp.prepare(network(momentum=momentum)) for momentum in (0.1, None)]
    on_gpu = batch.cuda()
    return [waits_in_a_step(*pair) for pair in ((ddp, on_gpu), (synced, on_gpu), *((each, batch) for each in ours))]


def test_a_step_with_pinned_batches_and_synchronized_batch_norm_makes_no_wait(gpus):
    for ddp, torchs_batch_norm, *ours in gpus.on_ranks(count_waits, disable=["sync_batchnorm"]):
        assert ours == [ddp, ddp] == [0, 0]
        assert torchs_batch_norm > 0


def moved_and_back(rank, **options):
    """The first layer is unfrozen at one step, and rank 0 alone takes the model to the CPU after another."""
    alone = network()[::3].double()
    alone[0].requires_grad_(False)
    model = safeddp.prepare(copy.deepcopy(alone), **options)
    for step, batch in enumerate(torch.randn(6, 4, 1, 4, 4, dtype=torch.float64)):
        if step == 4 and rank == 0:
            model.cpu().cuda()
        for each, images in ((alone, batch), (model, batch.chunk(2)[rank])):
            if step == 1:
                each.requires_grad_(True)
            each.zero_grad()
            each(images).square().mean().backward()
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    errors = [(ours.grad.cpu() - right.grad).abs().max().item() for ours, right in pairs]
    model.module[0].requires_grad_(False)
    return max(errors), waits_in_a_step(model, batch.cuda())


def test_a_model_that_one_rank_took_to_the_cpu_and_back_is_still_joined(gpus):
    found = gpus.on_ranks(lambda rank: [moved_and_back(rank, find_unused_parameters=each) for each in (False, True)])
    for (error, waits), (error_with_search, _) in found:
        assert (error < 1e-9, error_with_search < 1e-9, waits) == (True, True, 0)


class Inputs(nn.Linear):
    def forward(self, packed, other):
        return packed, other


def odd_inputs(rank):
    model, reused = safeddp.prepare(Inputs(1, 1)), torch.ones(4).pin_memory()
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 2), torch.zeros(3, 2)], enforce_sorted=False)
    with torch.no_grad():
        moved, _ = model(packed, other=None)
        assert torch.vmap(lambda each: model(None, each)[1])(torch.ones(2, 2)).is_cuda
        keep_gpu_busy(0.5)
        _, (other,) = model(None, other=[reused])
        reused.zero_()  # as a script that fills one buffer for each batch
    return [each.device.type for each in moved], other.is_cuda, other.sum().item()


def test_a_packed_sequence_is_moved_whole_and_a_pinned_input_is_free_after_the_call(gpus):
    assert gpus.on_ranks(odd_inputs) == [(["cuda", "cpu", "cuda", "cuda"], True, 4)] * 2


def pinned(rank):
    samples = [{"image": MetaTensor(torch.full((1, 40, 40, 40), float(n)), meta={"n": n})} for n in range(12)]
    batches = list(safeddp.eval_loader(samples, 2, num_workers=1, pin_memory=True, multiprocessing_context="fork"))
    return [
        (each["image"].is_pinned(), each["image"].cuda().max().item(), each["image"].meta["n"][1]) for each in batches
    ]


def test_pin_memory(gpus):
    first, second = gpus.on_ranks(pinned)
    assert first + second == [(True, index, index) for index in range(1, 12, 2)]


def masks(count):
    return torch.rand(count, 2, 1, 5, 5, generator=torch.Generator().manual_seed(0)) > 0.5


def dice_scores(rank):
    found = []
    for count in (1, 3):
        dice = DiceMetric()
        for pair in safeddp.eval_loader(masks(count)):
            dice(*pair.cuda().unbind(1))
        found.append(safeddp.aggregate(dice).item())
    return found, get_dist_device() == safeddp.context().device, safeddp.gather(torch.ones(rank + 1).cuda()).is_cuda


def test_metrics_are_exact_with_uneven_and_empty_ranks(gpus):
    scores = [f1_score(label.flatten(), prediction.flatten()) for prediction, label in masks(3)]
    assert gpus.on_ranks(dice_scores) == [(pytest.approx([scores[0], sum(scores) / 3]), True, True)] * 2


def train(rank, stop_after, resume):
    torch.manual_seed(0)
    loader = safeddp.train_loader(torch.randn(12, 1, 4, 4), 2, pin_memory=True)
    model = safeddp.prepare(network().append(nn.Dropout()))
    torch.manual_seed(rank)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.GradScaler(init_scale=64, growth_interval=2)
    state, steps = {"model": model, "optimizer": optimizer, "scaler": scaler, "loader": loader}, 0
    if resume:
        safeddp.load_checkpoint("last.pt", into=state)
    for _ in range(loader.epoch, 2):
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                scaler.scale(model(batch).float().square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            if (steps := steps + 1) == stop_after:
                return safeddp.save_checkpoint("last.pt", state, collective=True)
    return steps, dict(model.state_dict()), scaler.get_scale()


def test_a_resumed_run_ends_as_one_that_never_stopped(gpus):
    whole = gpus.on_ranks(train, None, False)
    gpus.on_ranks(train, 2, False)
    for (steps, *resumed), (all_steps, *expected) in zip(gpus.on_ranks(train, None, True), whole, strict=True):
        assert (steps, all_steps) == (4, 6)
        assert_close(resumed, expected, atol=1e-6, rtol=0)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launched = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not (operator.is_view or re.match("(new_)?empty|detach|record_stream", operator.__name__)):
            is_last = bool(args) and torch.is_tensor(args[0]) and args[0].dim() == 5 and args[0].stride(1) == 1
            self.launched.append((operator.__name__.partition(".")[0], is_last))
        return operator(*args, **kwargs or {})


def operators_of(model):
    batch = torch.randn(2, 4, 3, 3, 3, device="cuda").contiguous(memory_format=torch.channels_last_3d)
    for _ in range(3):
        model.zero_grad()
        with Operators() as mode:
            model(batch).backward(batch)
    return Counter(mode.launched)


def operators_of_a_layer(rank):
    found = []
    for wrap in safeddp.prepare, lambda network: DistributedDataParallel(TORCH_CONVERTER(network.cuda())):
        one, two = (operators_of(wrap(nn.Sequential(*[nn.BatchNorm3d(4) for _ in range(n)]))) for n in (2, 3))
        found.append(two - one)
    return found


def test_a_layer_launches_no_more_than_torchs_and_takes_its_channels_last_kernels(gpus):
    for ours, theirs in gpus.on_ranks(operators_of_a_layer, disable=["sync_batchnorm", "finite_check"]):
        assert ours.total() <= min(theirs.total(), 30), (ours, theirs)
        on_images = [{name for name, is_last in each if is_last and "gather" not in name} for each in (ours, theirs)]
        assert (
            on_images
            == [{f"batch_norm_{name}" for name in ("stats", "elemt", "backward_reduce", "backward_elemt")}] * 2
        )


def statistics_after(rank, sizes, overflows):
    layer = safeddp.prepare(nn.BatchNorm1d(2))
    layer(torch.full((sizes[rank], 2), torch.inf if overflows else 1.0))
    return dict(layer.module.named_buffers())


def test_a_step_that_is_empty_or_overflows_leaves_the_running_statistics(gpus):
    cases = ([0, 0], False), ([0, 2], True), ([2, 2], True)
    for found in gpus.on_ranks(lambda rank: [statistics_after(rank, *each) for each in cases]):
        assert_close(found, [dict(nn.BatchNorm1d(2).named_buffers())] * 3, atol=0, rtol=0)
