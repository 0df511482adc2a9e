"""No finding for a program that is right, however unusual."""

import copy
import gc
import itertools
import tempfile
import weakref

import pytest
import torch
import torch.distributed as dist
from monai.losses import ContrastiveLoss, DiceLoss
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, DistributedSampler

import safeddp
from tests.checks.programs import WRAPS, Net, batch, loss_of, rank, sgd, train

pytestmark = pytest.mark.internals


def cases(count=64):
    return list(torch.randn(count, 4, generator=torch.Generator().manual_seed(0)))


def plain(wrap):
    model, loader = wrap(Net()), safeddp.train_loader(cases(), 2)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in loader.epochs(8):
        train(model, optimizer, loader)


def gan(wrap):
    generator, critic = wrap(nn.Linear(4, 4)), wrap(Net())
    optimizers = sgd(generator), sgd(critic)
    for step in range(9):
        for _ in range(2):
            optimizers[1].zero_grad()
            critic(torch.cat([generator(batch(step)).detach(), batch(step)])).square().mean().backward()
            optimizers[1].step()
        optimizers[0].zero_grad()
        critic.requires_grad_(False)
        critic.module(generator(batch(step))).mean().backward()
        critic.requires_grad_(True)
        optimizers[0].step()


def two_optimizers_for_one_model(wrap):
    model = wrap(Net())
    optimizers = sgd(model.module.encoder), torch.optim.Adam(model.module.head.parameters())
    for step in range(9):
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        for optimizer in optimizers[: 1 + step % 2]:
            optimizer.step()


def one_optimizer_for_two_models(wrap):
    first, second = wrap(nn.Linear(4, 4)), wrap(nn.Linear(4, 1))
    train(lambda x: second(first(x)), sgd(first, second))


def ema_that_rank_zero_swaps_in(wrap):
    network = Net()
    ema, model = AveragedModel(network), wrap(network)
    optimizer = sgd(model)
    for step in range(9):
        train(model, optimizer, [batch(step)])
        if rank() == 0:
            ema.update_parameters(network)
            kept = copy.deepcopy(network.state_dict())
            network.load_state_dict(ema.module.state_dict())
            network.load_state_dict(kept)
    if rank() == 0:
        for own, averaged in zip(network.parameters(), ema.parameters(), strict=True):
            own.data.copy_(averaged)


def best_weights_loaded_on_rank_zero_at_the_end(wrap):
    model = wrap(Net())
    train(model, optimizer := sgd(model))
    if rank() == 0:
        model.module.load_state_dict(Net().state_dict())
    del optimizer


def accumulation(wrap):
    model, loader = wrap(Net()), safeddp.train_loader(cases(), 3)
    optimizer = sgd(model)
    for group in safeddp.accumulate(loader, model, steps=3):
        for x in group:
            loss_of(model, x).backward()
        optimizer.step()
        optimizer.zero_grad()


def uneven_under_join(wrap):
    model = wrap(Net())
    with Join([model]):
        train(model, sgd(model), 3 + 6 * rank())


def local_sgd(wrap):
    model = wrap(Net())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(period=4, warmup_steps=2)), 9)


def local_sgd_by_hand(wrap):
    model = wrap(Net())
    optimizer = sgd(model)
    for _ in range(3):
        with model.no_sync():
            train(model, optimizer, 3)
        for each in model.parameters():
            each.data = safeddp.reduce(each.data)


def zero(wrap):
    model = wrap(Net())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 9)


def fsdp2(wrap):
    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    train(model, sgd(model), safeddp.train_loader(cases(), 4))


def gradients_joined_by_hand(wrap):
    model = Net()
    optimizer = sgd(model)
    for x in safeddp.train_loader(cases(), 4):
        optimizer.zero_grad()
        loss_of(model, x).backward()
        for each in model.parameters():
            dist.all_reduce(each.grad)
        optimizer.step()


def a_probe_on_rank_zero(wrap):
    model, probe = wrap(Net()), Net()
    optimizer, own = sgd(model), sgd(probe)
    for x in safeddp.train_loader(cases(), 4):
        train(model, optimizer, [x])
        if rank() == 0:
            train(probe, own, [x])


def an_input_fitted_to_each_batch(wrap):
    model = wrap(Net())
    optimizer = sgd(model)
    for x in safeddp.train_loader(cases(), 4):
        shift = nn.Parameter(torch.zeros(4))
        attack = torch.optim.SGD([shift], 0.1)
        for _ in range(3):
            shift.grad = torch.autograd.grad(-loss_of(model.module, x + shift), shift)[0]
            attack.step()
        train(model, optimizer, [x + shift.detach()])


def one_fold_for_each_rank(wrap):
    model = Net()
    train(model, sgd(model), DataLoader(cases()[rank() :: 2], 2, shuffle=True))


def one_fold_in_a_group_of_one(wrap):
    model = wrap(Net(), process_group=dist.new_subgroups(1)[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * (1 + rank()))
    train(model, optimizer, DataLoader(cases(), 2))


def validation_on_rank_zero(wrap):
    model, loader = wrap(nn.Sequential(nn.Dropout(), Net())), safeddp.train_loader(cases(), 8)
    optimizer = sgd(model)
    for _ in range(3):
        train(model.train(), optimizer, loader)
        if rank() == 0:
            with torch.no_grad():
                for x in DataLoader(cases(), 2):
                    model.eval().module(x)


def all_in_eval_mode(wrap):
    model = wrap(Net()).eval()
    train(model, sgd(model))


def adaptation_at_test_time(wrap):
    model = wrap(Net())
    train(model, optimizer := sgd(model))
    train(model.module, optimizer, safeddp.eval_loader(cases(9), 2))


def each_rank_slices_the_batch(wrap):
    model = wrap(Net())
    train(model, sgd(model), (x.chunk(2)[rank()] for x in DataLoader(cases(), 4)))


def each_rank_skips_the_others_batches(wrap):
    model = wrap(Net())
    train(model, sgd(model), (x for index, x in enumerate(DataLoader(cases(), 2)) if index % 2 == rank()))


def independent_shuffles(wrap):
    model, generator = wrap(Net()), torch.Generator().manual_seed(rank())
    train(model, sgd(model), DataLoader(cases(), 2, shuffle=True, generator=generator))


def a_stock_sampler(wrap):
    model, sampler = wrap(Net()), DistributedSampler(cases())
    optimizer = sgd(model)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        train(model, optimizer, DataLoader(cases(), 4, sampler=sampler))


def overflows_that_the_scaler_skips(wrap):
    model = wrap(Net())
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for step in range(9):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch(step)) * (1e38 if step % 3 == rank() else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16


def a_bad_step_skipped_by_all(wrap):
    model = wrap(Net())
    optimizer = sgd(model)
    for step in range(9):
        optimizer.zero_grad()
        loss = loss_of(model, batch(step) / (step != 2 + rank()))
        loss.backward()
        if not safeddp.reduce(not loss.isfinite(), "any"):
            optimizer.step()


def compressed_gradients(wrap):
    model = wrap(Net())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, sgd(model))


def a_parameter_that_ddp_is_told_to_ignore(wrap):
    network = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["head.bias"])
    model = wrap(network)
    train(model, sgd(model))


def a_closure(wrap):
    model = wrap(Net())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, batch(0))).backward()
        return safeddp.reduce(loss.detach())

    for _ in range(4):
        optimizer.step(closure)


def batch_losses_that_are_joined_or_only_logged(wrap):
    model = wrap(nn.Linear(4, 4))
    synced, optimizer = safeddp.sync_loss(DiceLoss(sigmoid=True, batch=True)), sgd(model)
    for step in range(3):
        output, label = model(x := batch(step))[:, None], (x > 0)[:, None].float()
        DiceLoss(sigmoid=True, batch=True)(output, label)
        joined = safeddp.gather(output[:, 0], grad=True)
        contrast = ContrastiveLoss()(joined, joined.flip(0)) + safeddp.sync_loss(ContrastiveLoss())(output[:, 0], x)
        (synced(output, label) + DiceLoss(sigmoid=True)(output, label) + contrast).backward()
        optimizer.step()


def two_views_gathered_by_hand(wrap):
    model = wrap(nn.Linear(4, 4))
    views = (torch.cat(all_gather(each.contiguous())) for each in model(torch.cat([batch(0), batch(1)])).chunk(2))
    ContrastiveLoss()(*views).backward()


def a_save_after_a_step_that_all_skipped(wrap):
    model = wrap(Net())
    train(model, optimizer := sgd(model))
    loss_of(model, batch(9)).backward()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(optimizer.state_dict(), f"{folder}/last.pt")


def a_short_loader_that_is_cycled(wrap):
    model, loader = wrap(Net()), safeddp.train_loader(cases(4), 2)
    endless = (each for _ in range(99) for each in loader)
    train(model, sgd(model), (torch.cat(list(itertools.islice(endless, 2))) for _ in range(4)))


def a_peek_at_a_shared_loader_in_each_step(wrap):
    model, shown = wrap(Net()), DataLoader(cases(), 2, shuffle=True)
    optimizer, batches = sgd(model), iter(safeddp.train_loader(cases(), 2))
    for _ in range(12):
        next(iter(shown))
        train(model, optimizer, [next(batches)])


def a_sampler_whose_padding_the_script_leaves_out(wrap):
    sampler = DistributedSampler(cases(5), shuffle=False)
    sampler.valid_length = 3 - rank()
    list(DataLoader(cases(5), sampler=sampler))


def folds_one_after_another(wrap):
    for _ in range(3):
        plain(wrap)


PROGRAMS = [
    each
    for name, each in list(globals().items())
    if getattr(each, "__module__", "") == __name__ and each.__code__.co_varnames[:1] == ("wrap",)
]


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: each.__name__)
def test_no_finding(two_ranks, program, wrap):
    two_ranks(program, WRAPS[wrap])
    assert two_ranks.findings == []


def test_the_checks_keep_nothing_alive(two_ranks):
    def freed():
        model, loader = safeddp.prepare(nn.Sequential(nn.BatchNorm1d(4), Net())), DataLoader(cases(), 4)
        train(model, optimizer := sgd(model), loader)
        train(model, optimizer, 2)
        model(x := batch(0))
        things = (
            model,
            optimizer,
            loader,
            x.untyped_storage(),
            *(each.untyped_storage() for each in model.parameters()),
        )
        references = list(map(weakref.ref, things))
        del model, optimizer, loader, things, x
        gc.collect()
        return [each() for each in references if each() is not None]

    assert two_ranks(freed) == [[], []]
