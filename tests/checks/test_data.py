"""Ranks that divide different lists, that train on the same batches, or that lose an epoch."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import Dataset, partition_dataset
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler, random_split

import safeddp
from safeddp.data.loaders.case_lists import CaseList, difference
from tests.checks.programs import WRAPS, Net, code_at, only, rank, sgd, train
from tests.helpers import failure, run_python, write_script

pytestmark = pytest.mark.internals


def files(folder="/data", count=40):
    return [{"image": f"{folder}/case{index}/image.nii.gz", "label": index % 2} for index in range(count)]


def shuffled(cases):
    return random.Random(rank()).sample(cases, len(cases))


class Scans(torch.utils.data.Dataset):
    """A script's own dataset."""

    def __init__(self, cases):
        self.paths = [each["image"] for each in cases]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.tensor([index / 40, 0.5, 0, 0])


class Table:
    def __init__(self, names):
        self.rows = pd.DataFrame({"image": names})

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index


def test_a_dataset_that_keeps_a_table_is_known_by_its_rows():
    assert CaseList.of(Table(["a", "b"])) == CaseList.of(["a", "b"]) != CaseList.of(Table(["a", "c"]))


def partitioned(cases):
    return Dataset(partition_dataset(cases, num_partitions=2)[rank()])


# Each has the dataset, a part of the message, and whether the difference is certain.
LISTS = {
    "an unseeded split": (
        lambda: random_split(Dataset(files()), [30, 10], torch.Generator().manual_seed(rank()))[0],
        "different cases",
        True,
    ),
    "an unsorted glob": (lambda: Dataset(shuffled(files())), "same cases in different orders", True),
    "a dataset of the script's own": (lambda: Scans(shuffled(files())), "same cases in different orders", True),
    "partitioned already": (lambda: partitioned([f"/data/{index}.nii" for index in range(8)]), "not partition", True),
    "partitioned by folder": (lambda: partitioned(files()), "do not partition", True),
    "arrays": (lambda: shuffled(list(torch.arange(40.0).reshape(10, 4))), "same cases in different orders", True),
    "random stand-ins": (lambda: list(torch.randn(10, 4) + rank()), "different cases", False),
    "names of a rank's own beside the cases'": (
        lambda: [{"image": f"{index}.nii", "out": f"{index}-{rank()}.nii"} for index in range(8)],
        "different cases",
        False,
    ),
}
LOADERS = {
    "train_loader()": safeddp.train_loader,
    "eval_loader()": safeddp.eval_loader,
    "a DistributedSampler": lambda dataset: DataLoader(dataset, sampler=DistributedSampler(dataset)),
}


def read(make_dataset, make_loader):
    return len(list(make_loader(make_dataset())))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", LISTS)
def test_different_lists_are_found(two_ranks, name, loader):
    make_dataset, cause, is_certain = LISTS[name]
    errors = two_ranks(failure, read, make_dataset, LOADERS[loader])
    if is_certain and loader == "train_loader()":
        assert (errors[0] == errors[1], two_ranks.findings) == (True, [])
        text = errors[0].removeprefix("SafeDDPError: ")
    else:
        finding = only(two_ranks, "case_list_check")
        assert (errors, finding.is_error) == (["no error"] * 2, is_certain and loader == "eval_loader()")
        assert "make_loader(make_dataset())" in code_at(finding)
        text = finding.text
    assert text.startswith(f"the ranks give {loader} different lists")
    assert cause in text
    assert "cases = safeddp.broadcast(cases)" in text


def predict_what_is_left(local_rank, remedy):
    cases = [f"case{index}.nii.gz" for index in range(4 * local_rank, 12)]
    return [name for batch in safeddp.eval_loader(remedy(cases)) for name in batch]


@pytest.mark.preloaded("monai")
def test_a_certain_difference_ends_the_job(tmp_path):
    source = """
    import safeddp
    from tests.checks.test_data import predict_what_is_left

    if __name__ == "__main__":
        safeddp.launch(predict_what_is_left, (list,), nprocs=2)
    """
    status, output = run_python(write_script(tmp_path, source))
    assert (status, "SafeDDPError: the ranks give eval_loader() different lists" in output) == (1, True), output


def test_broadcast_is_a_remedy(two_ranks):
    first, second = two_ranks(lambda: predict_what_is_left(rank(), safeddp.broadcast))
    assert (first + second, two_ranks.findings) == ([f"case{index}.nii.gz" for index in range(12)], [])


OWN_FOLDERS = {
    "a root": lambda: files(f"/scratch/node{rank()}" + "/copy" * rank()),
    "in the middle": lambda: [f"/data/case{index}/rank{rank()}/image.nii.gz" for index in range(8)],
    "for the output": lambda: [{**each, "out": f"/scratch/rank{rank()}"} for each in files()],
}


@pytest.mark.parametrize("folder", OWN_FOLDERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_folders_may_differ(two_ranks, loader, folder):
    two_ranks(read, lambda: Dataset(OWN_FOLDERS[folder]()), LOADERS[loader])
    assert two_ranks.findings == []


def validate_on_several_sets():
    for count in 6, 1, 8:
        if len(loader := safeddp.eval_loader(files()[:count])):
            list(loader)


def test_a_rank_may_skip_its_empty_share(two_ranks):
    two_ranks(validate_on_several_sets)
    assert two_ranks.findings == []


CERTAINTIES = {
    "a folder for each case, partitioned": (lambda rank: [f"/d/c{each}/t1.nii" for each in range(rank, 20, 2)], True),
    "slices, partitioned": (lambda rank: [f"/d/c{each // 8 * 2 + rank}.nii" for each in range(80)], True),
    "temporary folders": (lambda rank: [f"/tmp/tmp{rank}x{each}/t1.nii" for each in range(20)], False),
    "outputs": (lambda rank: [(f"/d/c{each}/t1.nii", f"/o/c{each}_{rank}.nii") for each in range(20)], False),
}


@pytest.mark.parametrize("name", CERTAINTIES)
def test_which_differences_are_certain(name):
    make, is_certain = CERTAINTIES[name]
    assert difference({rank: CaseList.of(make(rank)) for rank in range(2)}, "").is_certain == is_certain


def test_samplers_with_different_seeds_are_found(two_ranks):
    two_ranks(read, files, lambda dataset: DataLoader(dataset, sampler=DistributedSampler(dataset, seed=rank())))
    assert "seed 1, epoch 0" in only(two_ranks, "case_list_check").text


NAMES = st.lists(st.from_regex(r"[ab]{1,2}(/[ab]{1,2}){0,2}", fullmatch=True), min_size=2, max_size=8, unique=True)


@given(NAMES, st.data())
def test_lists_differ_exactly_when_their_order_does(names, data):
    other = data.draw(st.permutations(names))
    lists = [CaseList.of([f"{root}/{each}" for each in found]) for root, found in (("/x", names), ("/y/z", other))]
    assert (difference(dict(enumerate(lists)), "") is None) == (other == names)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randn(64, 4, generator=torch.Generator().manual_seed(0)))


def weighted():
    sampler = WeightedRandomSampler([1.0] * 40, 40, generator=torch.Generator().manual_seed(0))
    return DataLoader(Scans(files()), 2, sampler=sampler)


def prefetched(loader):
    with ThreadPoolExecutor(1) as thread:
        batches = thread.submit(iter, loader).result()
        coming = thread.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield batch


SAME = {
    "no sampler": (lambda: DataLoader(list(torch.randn(64, 4)), 2), "Use safeddp.train_loader"),
    "no sampler, with workers": (
        lambda: DataLoader(Scans(files()), 2, num_workers=2, multiprocessing_context="fork"),
        "beginning with /data/case0/image.nii.gz",
    ),
    "the first of two loaders": (
        lambda: map(
            torch.cat, zip(DataLoader(Scans(files()), 2), safeddp.train_loader(Scans(files()), 4), strict=False)
        ),
        "Use safeddp.train_loader",
    ),
    "a seeded weighted sampler": (weighted, "sampler= such as a weighted one"),
    "an iterable dataset": (lambda: DataLoader(Stream(), 2), "seems to ignore the rank"),
    "one rank number for all": (
        lambda: DataLoader(Scans(files()), 2, sampler=DistributedSampler(files(), rank=0)),
        "its own global rank",
    ),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("name", SAME)
def test_the_same_batches_are_found(two_ranks, name, wrap):
    def run():
        model = WRAPS[wrap](Net())
        train(model, sgd(model), SAME[name][0]())

    two_ranks(run)
    finding = only(two_ranks, "same_batch_check")
    assert finding.text.startswith("ranks 0-1 train on the same batches")
    assert SAME[name][1] in finding.text
    assert re.match("for x in|.*zip", code_at(finding))


@pytest.mark.parametrize("wrap", WRAPS)
def test_they_are_found_behind_the_scripts_own_thread(two_ranks, wrap):
    def run():
        model = WRAPS[wrap](Net())
        train(model, sgd(model), prefetched(DataLoader(Scans(files()), 2)))

    two_ranks(run)
    finding = only(two_ranks, "same_batch_check")
    assert finding.text.startswith("ranks 0-1 train on the same batches")
    assert "Use safeddp.train_loader" in finding.text


def counting_first(uses_epochs, trains=True):
    model, loader = safeddp.prepare(Net()), safeddp.train_loader(list(torch.randn(16, 4)), 2)
    optimizer = sgd(model)
    count = sum(len(each) for each in loader)
    for _ in loader.epochs(2) if uses_epochs else range(2):
        train(model, optimizer, loader) if trains else list(loader)
    return count, loader.epoch


def test_a_pass_that_uses_up_an_epoch_is_found(two_ranks):
    assert two_ranks(counting_first, False) == [(8, 3)] * 2
    finding = only(two_ranks, "epoch_check")
    assert "loader.epochs(n)" in finding.text
    assert code_at(finding).startswith("count = ")


@pytest.mark.parametrize(("uses_epochs", "trains"), [(True, True), (False, False)])
def test_it_is_fine_with_epochs_and_in_a_job_that_does_not_train(two_ranks, uses_epochs, trains):
    two_ranks(counting_first, uses_epochs, trains)
    assert two_ranks.findings == []
