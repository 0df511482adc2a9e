"""`train_loader` and `eval_loader`."""

import operator
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import torch
from monai.data import DataLoader
from monai.utils import get_seed
from torch.utils.data import IterableDataset

from safeddp.data.loaders.case_lists import CaseList, difference
from safeddp.data.loaders.costs import Cost, Steps, agreed_costs
from safeddp.data.loaders.draws import Draws
from safeddp.data.loaders.samplers import DrawnSampler, EvalSampler, TrainSampler, WholeBatches
from safeddp.data.loaders.train_loader import TrainLoader, batch_of_a_rank
from safeddp.data.seeding.paired import ambiguous_pair
from safeddp.data.seeding.transforms import randomizables
from safeddp.distributed import collectives, findings, ranks
from safeddp.errors import SafeDDPError
from safeddp.model import progress
from safeddp.patching import protections
from safeddp.utils.messages import warn


def length_of(dataset: object, caller: str) -> int:
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__"):
        raise SafeDDPError(
            f"{caller}() divides the cases by index, so it needs a dataset with __len__ and __getitem__, but got a "
            f"{type(dataset).__name__}. Use a map-style dataset such as monai.data.Dataset."
        )
    return len(dataset)


def _refuse_beside(kind: str, options: Mapping[str, object]) -> None:
    for name in ("shuffle",) if kind == "sampler" else ("shuffle", "sampler", "batch_size", "drop_last"):
        if options.get(name):
            raise SafeDDPError(f"train_loader() takes no {name} beside a {kind}, which decides that. Leave it out.")


def _generator(seed: int, rank: int) -> torch.Generator:
    # Its own, since a DataLoader otherwise draws from torch's global generator, and MONAI's resets that one.
    return torch.Generator().manual_seed((seed + rank) % 2**64)


def _warn_of_options(dataset: object, options: Mapping[str, Any]) -> None:
    if not options.get("in_order", True) and options.get("num_workers", 0) > 1:
        warn(
            "in_order=False is ignored: train_loader() counts the cases that are done from the start of the epoch, so "
            "a resumed run would lose those that were overtaken. To hide slow cases, raise prefetch_factor."
        )
    if get_seed() is not None and (name := ambiguous_pair(randomizables(dataset), get_seed())):
        warn(
            f"Two pipelines of this dataset have a {name}, and both have set_determinism's seed, so they draw alike, "
            "as in torch's DataLoader. That suits an image and its label: give both one other seed with "
            "set_random_state() to end this warning. For independent views, give them different seeds."
        )


def train_loader(
    dataset: object,
    batch_size: int | None = 1,
    *,
    seed: int | None = None,
    sampler: Iterable[int] | None = None,
    batch_sampler: Iterable[Sequence[int]] | None = None,
    total_batch_size: int | None = None,
    cost: Cost = None,
    **loader_kwargs: object,
) -> TrainLoader:
    """Collective. Return a MONAI DataLoader over this rank's share of `dataset`.

    Every rank gets the same number of batches, padded with repeated cases where needed, and once training has gone
    on, the next pass has a new order and new augmentation. Neither depends on the number of ranks or workers.

    Args:
        dataset: The whole map-style dataset, the same on every rank.
        batch_size: Cases in one rank's batch.
        seed: For the order and the augmentation. By default rank 0's `torch.initial_seed()`, mixed with the training
            done since this process made its first `train_loader`.
        sampler: An ordinary sampler over the whole dataset, the same on every rank. Its draws depend only on the seed
            and the epoch, and are divided among the ranks.
        batch_sampler: Likewise, but each rank gets whole batches.
        total_batch_size: In place of `batch_size`, the cases in all ranks' batches together, so that a run means the
            same on any number of ranks. The last step is padded to it too, unless `drop_last`.
        cost: One number for each case, such as a bag's tiles, or "files" for the sizes of the files that it names.
            Cases of like cost then come in one step, so that no rank waits, and the last step is whole as above.
        loader_kwargs: Other options of `DataLoader`, such as `num_workers`.

    Example:
        loader = safeddp.train_loader(dataset, batch_size=2, num_workers=4)
        for batch in loader: ...
    """
    rank, world_size = ranks.world()

    draws: list[Draws] = []

    def describe() -> tuple[tuple[int, progress.Count], str, CaseList | None]:
        length = length_of(dataset, "train_loader")
        if length == 0:
            raise SafeDDPError("train_loader() got an empty dataset. Check the data list and its paths.")
        layout = f"{length} cases, batch_size={batch_size}, drop_last={bool(loader_kwargs.get('drop_last'))}"
        if total_batch_size is not None:
            if batch_size != 1 or batch_sampler is not None:
                raise SafeDDPError("train_loader() takes total_batch_size, batch_size or batch_sampler, but only one.")
            layout += f", total_batch_size={batch_of_a_rank(total_batch_size, world_size) * world_size}"
        layout += ", a cost" * (cost is not None)
        for name, given in (("sampler", sampler), ("batch_sampler", batch_sampler)):
            if given is not None and given is not False:
                _refuse_beside(name, {**loader_kwargs, "sampler": draws, "batch_size": batch_size not in (1, None)})
                draws.append(Draws(given, length, is_batched=name == "batch_sampler"))
                layout += f", a {name}"
        cases = CaseList.of(dataset) if world_size > 1 and findings.is_wanted("case_list_check") else None
        return (torch.initial_seed() if seed is None else operator.index(seed), progress.total), layout, cases

    seeds, layouts, lists = zip(*collectives.exchange(describe, "train_loader()"), strict=True)
    collectives.require_same(
        layouts,
        "train_loader() needs the whole dataset, with the same options, on every rank.",
        "It divides the cases itself, so do not partition them first. "
        "If the ranks find different files, use rank 0's list everywhere: cases = safeddp.broadcast(cases).",
    )
    if all(lists) and (found := difference(dict(enumerate(lists)), "train_loader()")):
        if found.is_certain:
            raise SafeDDPError(findings.Finding("case_list_check", found.text, None).message)
        if rank == 0:
            findings.report("case_list_check", found.text, found.topic)
    protections.apply("training_count", progress.count_training)
    shuffle, (base_seed, trained) = loader_kwargs.pop("shuffle", True) is not False, seeds[0]
    if draws:
        share: TrainSampler = DrawnSampler(dataset, rank, world_size, base_seed, draws[0])
    else:
        share = TrainSampler(dataset, rank, world_size, shuffle, base_seed)
    if total_batch_size is not None:
        batch_size = batch_of_a_rank(total_batch_size, world_size)
    if total_batch_size is not None or cost is not None:
        costs = None if cost is None else agreed_costs(cost, dataset, "train_loader()")
        share.steps = Steps((batch_size or 1) * world_size, bool(loader_kwargs.get("drop_last")), costs)
    if seed is None:
        share.mix_in(trained)
    if isinstance(share, DrawnSampler):
        share.require_same_draws()
    options = {"generator": _generator(share.seed, rank), **loader_kwargs, "sampler": share, "in_order": True}
    if rank == 0:
        _warn_of_options(dataset, loader_kwargs)
    if isinstance(share, DrawnSampler) and draws[0].is_batched:
        loader = TrainLoader(dataset, **options)
        # DataLoader takes no sampler beside a batch_sampler, but scripts and Lightning look for the epoch there.
        vars(loader).update(batch_sampler=WholeBatches(share), batch_size=None)
    else:
        loader = TrainLoader(dataset, batch_size=batch_size, **options)
    loader.may_pair_by_chance, loader.total_batch_size = seed is None and share.shuffle, total_batch_size
    if len(loader) == 0:
        raise SafeDDPError(
            f"train_loader() has no batch: each rank gets under {batch_size} cases, and drop_last drops so small a "
            "batch. Lower batch_size, or leave drop_last out."
        )
    return loader


def eval_loader(dataset: Any, batch_size: int | None = 1, *, cost: Cost = None, **loader_kwargs: Any) -> DataLoader:
    """Return a MONAI DataLoader over this rank's contiguous share, with no padding: each case is on one rank, once.

    Ranks may get different numbers of batches, or none, so keep collectives out of the loop.

    Args:
        dataset: The whole map-style dataset, the same on every rank.
        batch_size: Cases in one rank's batch.
        cost: One number for each case, or "files" for the sizes of the files that it names. The shares are then cut
            so that the largest cost is least, and this call is collective.
        loader_kwargs: Options of `DataLoader`, but no sampler, `shuffle` or `drop_last`.

    Example:
        for batch in safeddp.eval_loader(dataset):
            dice_metric(model(batch["image"]) > 0, batch["label"].to(device))
    """
    for name in "sampler", "batch_sampler", "shuffle", "drop_last":
        if loader_kwargs.get(name) not in (None, False):
            raise SafeDDPError(f"eval_loader() chooses each rank's cases itself, so it takes no {name}. Leave it out.")
    rank, world_size = ranks.world()
    length_of(dataset, "eval_loader")
    collectives.refuse_within_a_case("eval_loader()", "would give only that rank's share", "Use a plain DataLoader.")
    costs = None if cost is None else agreed_costs(cost, dataset, "eval_loader()")
    share = EvalSampler(dataset, rank, world_size, costs)
    options = {"generator": _generator(torch.initial_seed(), rank), **loader_kwargs, "sampler": share}
    return DataLoader(dataset, batch_size=batch_size, **options)
