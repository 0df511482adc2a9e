import copy
import random

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset, IterableDataset, ThreadDataLoader, ZipDataset
from monai.utils import set_determinism
from torch.utils.data import ConcatDataset, Subset, get_worker_info

import safeddp
from tests.helpers import caught_warnings

pytestmark = [pytest.mark.internals, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
LOADERS = {"torch": torch.utils.data.DataLoader, "monai": DataLoader, "thread": ThreadDataLoader}


class Draw(T.Randomizable, T.Transform):
    def __call__(self, data):
        return np.append(data, self.R.rand())


class RandomizableDataset(T.Randomizable, Dataset):
    """Like DecathlonDataset, whose transforms MONAI's own seeding does not reach."""


def draws(loader, workers, kind=Dataset):
    set_determinism(0)
    batches = LOADERS[loader](kind([np.empty(0)] * 8, T.Compose([Draw()])), num_workers=workers)
    try:
        return [batch.item() for _ in range(3) for batch in batches]
    finally:
        set_determinism(None)


def distinct(results):
    return len({draw for result in results for draw in result})


@pytest.mark.parametrize(("loader", "count"), [("torch", 4), ("monai", 24)])
def test_stock_repeats_its_draws(loader, count):
    # With one seed on all ranks, a stock rank draws what a plain process does.
    assert distinct([draws(loader, 2), draws(loader, 2)]) == count


@pytest.mark.parametrize(
    ("loader", "workers", "kind"),
    [(loader, workers, Dataset) for loader in LOADERS for workers in (0, 2)]
    + [("monai", 2, RandomizableDataset), ("monai", 2, IterableDataset), ("torch", 2, IterableDataset)],
)
def test_every_rank_worker_and_epoch_draws_its_own_and_a_seeded_run_repeats(two_ranks, loader, workers, kind):
    first = two_ranks(draws, loader, workers, kind)
    assert distinct(first) == 48
    assert two_ranks(draws, loader, workers, kind) == first


class Paired(torch.utils.data.Dataset):
    def __init__(self):
        self.image, self.label = (T.Compose([Draw()]).set_random_state(7) for _ in range(2))

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.image(np.empty(0)).item(), self.label(np.empty(0)).item()


def paired(workers):
    return [(image.item(), label.item()) for image, label in torch.utils.data.DataLoader(Paired(), num_workers=workers)]


@pytest.mark.parametrize("workers", [0, 2])
def test_transforms_that_were_seeded_alike_stay_in_step(two_ranks, workers):
    pairs = [pair for result in two_ranks(paired, workers) for pair in result]
    assert all(image == label for image, label in pairs)
    assert len(set(pairs)) == 8


AT_MODULE_LEVEL = Draw().set_random_state()


def from_everywhere(data):
    return np.append(AT_MODULE_LEVEL(Draw()(data)), [torch.rand(1).item(), np.random.rand(), random.random()])


def augmentations(workers, batch_size, persistent=False):
    nested = T.Compose([T.OneOf([Draw(), T.Compose([Draw()])]), T.Compose([Draw(), T.Lambda(from_everywhere)])])
    transform = T.Compose([T.Identity(), nested, T.ToNumpy()])
    parts = [CacheDataset([np.array([each + 0.0]) for each in range(3)], transform, progress=False)]
    parts.append(Subset(Dataset([np.array([each + 0.0]) for each in range(9)], transform), [3, 4]))
    options = {"num_workers": workers, "persistent_workers": persistent}
    loader = safeddp.train_loader(ConcatDataset(parts), batch_size, seed=5, **options)
    return {
        (epoch, int(row[0])): tuple(row[1:])
        for epoch in range(2)
        for batch in loader
        for row in torch.atleast_2d(torch.as_tensor(batch)).tolist()
    }


def test_a_samples_augmentation_depends_only_on_seed_epoch_and_index(on_ranks):
    expected = augmentations(0, 1)
    assert len({draw for row in expected.values() for draw in row}) == 2 * 5 * 7
    assert augmentations(2, 2) == augmentations(1, 3, True) == augmentations(0, None) == expected
    for size, workers in ((2, 0), (3, 2)):
        assert {key: row for rank in on_ranks(size)(augmentations, workers, 2) for key, row in rank.items()} == expected


@pytest.mark.parametrize("make", [DataLoader, safeddp.train_loader])
def test_zipped_pipelines_stay_in_step_as_in_monais_loader(make):
    def dataset():
        return Dataset([np.empty(0)] * 4, T.Compose([Draw(), Draw()]))

    assert all(torch.equal(image, label) for image, label in make(ZipDataset([dataset(), dataset()])))


class Views(torch.utils.data.Dataset):
    """Each sample is what each of the transforms makes of one image."""

    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 6

    def __getitem__(self, index):
        transforms = self.transforms.values() if isinstance(self.transforms, dict) else self.transforms
        return [torch.as_tensor(each(torch.arange(16.0).reshape(1, 4, 4))).flatten() for each in transforms]


def warp(*more):
    choice = T.OneOf([T.RandRotate90(1), T.RandFlip(1)])
    return T.Compose([T.RandAffine(1, translate_range=2, mode="nearest"), choice, T.RandRotate(3, prob=1), *more])


def copied():
    original = warp()
    return [original, copy.deepcopy(original)]


def seed_alike(worker_id):
    for each in get_worker_info().dataset.transforms:
        each.set_random_state(3)


VIEWS = {
    "seeded alike": (lambda: {name: warp().set_random_state(7) for name in "ab"}, True),
    "alike, in a list": (lambda: [warp().set_random_state(7), warp(T.RandFlip(0)).set_random_state(7)], True),
    "alike, bare": (lambda: [Draw().set_random_state(7), Draw().set_random_state(7)], True),
    "copied": (copied, True),
    "seeded apart": (lambda: [warp().set_random_state(seed) for seed in (7, 8)], False),
    "unseeded": (lambda: {name: warp() for name in "ab"}, False),
    "a plain list": (lambda: [Draw(), Draw()], False),
    "one generator": (lambda: [Draw().set_random_state(state=each) for each in [np.random.RandomState(0)] * 2], False),
}


def in_step(loader):
    pairs = list(loader)
    assert len({tuple(first.flatten().tolist()) for first, _ in pairs}) > 3
    return all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", VIEWS)
def test_transforms_are_in_step_exactly_where_they_are_in_torchs_loader(name, workers):
    make, expected = VIEWS[name]
    assert in_step(torch.utils.data.DataLoader(Views(make()))) == expected
    with caught_warnings() as caught:
        assert in_step(safeddp.train_loader(Views(make()), num_workers=workers)) == expected
    assert caught == []


def test_a_worker_init_fn_may_seed_them_alike():
    assert in_step(safeddp.train_loader(Views([warp(), warp()]), num_workers=1, worker_init_fn=seed_alike))


def test_pipelines_that_only_set_determinism_seeded_alike_stay_in_step_with_a_warning_whose_advice_works():
    set_determinism(0)
    try:
        with caught_warnings() as caught:
            assert in_step(torch.utils.data.DataLoader(Views([warp(), warp()])))
            assert in_step(safeddp.train_loader(Views([warp(), warp()])))
            assert in_step(safeddp.train_loader(Views([warp().set_random_state(1) for _ in range(2)])))
            assert not in_step(safeddp.train_loader(Views([warp().set_random_state(seed) for seed in (1, 2)])))
            safeddp.train_loader(ConcatDataset([Dataset([0], warp()), Dataset([1], warp())]))
    finally:
        set_determinism(None)
    (message,) = caught
    assert "both have set_determinism's seed" in message


def test_the_loops_own_generators_are_not_disturbed():
    def loop_draws(load):
        torch.manual_seed(1), np.random.seed(1), random.seed(1), AT_MODULE_LEVEL.set_random_state(1)
        if load:
            augmentations(0, 2)
        return torch.rand(1).item(), np.random.rand(), random.random(), AT_MODULE_LEVEL.R.rand()

    assert loop_draws(True) == loop_draws(False)


class Introspective(list):
    def __getitem__(self, index):
        return get_worker_info().dataset is self


def test_workers_see_the_users_own_dataset():
    dataset = Introspective([0])
    loader = safeddp.train_loader(dataset, num_workers=1)
    assert loader.dataset is dataset
    assert list(loader) == [True]
