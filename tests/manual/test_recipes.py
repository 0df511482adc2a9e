"""The code blocks of docs/recipes.md, run as they stand, give the answers of plain torch or scikit-learn."""

import csv
import functools
import json
import os
import random
import shlex
import sys
from unittest import mock

import monai
import pytest
import torch
from sklearn.metrics import f1_score, log_loss
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import default_collate

import safeddp
from tests.helpers import run_python, write_script
from tests.manual.examples import example, follow

IMBALANCE = example("recipes", "Class imbalance")
MIXED_PRECISION = example("recipes", "Accumulation with mixed precision")
FREEZING = example("recipes", "Freezing and unfreezing")
EMA = example("recipes", "An exponential moving average of the weights")
PLATEAU = example("recipes", "Plateau schedules and early stopping")
NAN = example("recipes", "Skipping a NaN step")
NOISE = example("recipes", "Different noise on each rank")
CSV = example("recipes", "A per-case CSV")
ROTATION = example("recipes", "Rotation and zoom as in nnU-Net")
FOLDS = example("recipes", "Cross-validation")
FOLD_PER_GPU = example("recipes", "One fold per GPU")
TENSORBOARD = example("recipes", "TensorBoard")
BAGS = example("recipes", "Bags of unequal size")
ITERABLE = example("recipes", "Iterable data")
BUNDLE = example("recipes", "A MONAI bundle")
NNUNET = example("recipes", "nnU-Net", "sh")

assert_equal = functools.partial(torch.testing.assert_close, atol=1e-9, rtol=0)


def cases(count, seed=0, dtype=torch.float64):
    values = torch.randn(count, 2, 3, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return [{"image": image, "label": label, "index": index} for index, (image, label) in enumerate(values)]


def network(norm=nn.BatchNorm1d, dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.encoder = nn.Sequential(nn.Linear(3, 4, bias=False), norm(4), nn.Tanh())
    model.head = nn.Linear(4, 3)
    return model.to(dtype)


def sgd(model, rate=0.1):
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9)


def weights_of(model):
    return {name: each.cpu() for name, each in safeddp.unwrap(model).state_dict().items()}


def in_order(data):
    """Two cases for each rank, so that the ranks' batches together are those of `joined`."""
    return safeddp.train_loader(data, 2, shuffle=False)


def joined(data, size=4):
    return [default_collate(data[start : start + size]) for start in range(0, len(data), size)]


def loss_of(model, batch):
    return mse_loss(model(batch["image"]), batch["label"])


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def prepared(data, model):
    """The names that most recipes take as given."""
    model = safeddp.prepare(model)
    return {"model": model, "optimizer": sgd(model), "loader": in_order(data), "loss_fn": mse_loss}


def imbalanced(labels):
    data = [{**case, "label": label} for case, label in zip(cases(len(labels)), labels, strict=True)]
    made = follow(IMBALANCE, labels=labels, dataset=data)
    drawn = [[index for batch in made.loader for index in batch["index"].tolist()] for _ in made.loader.epochs(10)]
    model, batch = safeddp.prepare(network()), next(iter(in_order(data)))
    loss = made.loss_fn.double()(model(batch["image"]), batch["label"])
    loss.backward()
    return drawn, loss.item(), [each.grad for each in model.parameters()]


def test_class_imbalance(two_ranks):
    labels = torch.tensor([0, 0, 1, 2] + [0] * 30 + [1] * 15 + [2] * 15 + [0] * 64 + [0] * 160)
    counts = torch.tensor([256.0, 16, 16], dtype=torch.float64)
    first, second = two_ranks(imbalanced, labels)
    assert {len(epoch) for epoch in first[0] + second[0]} == {len(labels) // 2}
    assert len({tuple(epoch) for epoch in first[0] + second[0]}) == 20
    shares = labels[torch.tensor(first[0] + second[0]).flatten()].bincount() / (10 * len(labels))
    assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=0.04)  # four standard deviations

    alone = network()
    logits = alone(joined(cases(len(labels)))[0]["image"])
    cross_entropy(logits, labels[:4], weight=1 / counts).backward()
    loss = log_loss(labels[:4], logits.detach().softmax(1), sample_weight=1 / counts[labels[:4]])
    assert_equal([first[1:], second[1:]], [(loss, [each.grad for each in alone.parameters()])] * 2)


def overflowing(dtype):
    """Ten batches, in groups of 4, 4 and 2. The second group overflows, on rank 1 and before its last batch."""
    data = cases(40, dtype=dtype)
    for case in data:
        case["label"] = case["label"] + 1.5  # so that some steps are clipped, and others not
    data[21]["label"][0] = torch.inf
    return data


def with_mixed_precision(dtype):
    model, types = network(dtype=dtype), set()
    model.head.register_forward_hook(lambda layer, inputs, output: types.add(output.dtype))
    with mock.patch("torch.GradScaler", functools.partial(torch.GradScaler, init_scale=1024)):  # no other overflow
        made = follow(MIXED_PRECISION, epochs=2, **prepared(overflowing(dtype), model))
    return weights_of(model), made.scaler.get_scale(), types


def check_mixed_precision(results, computed_in, tolerance, dtype):
    alone, batches = network(dtype=dtype).double(), joined(overflowing(dtype))
    optimizer = sgd(alone)
    for group in [batches[:4], batches[4:8], batches[8:]] * 2:
        optimizer.zero_grad()
        losses = [mse_loss(alone(batch["image"].double()), batch["label"].double()) for batch in group]
        if (loss := sum(losses) / len(group)).isfinite():
            loss.backward()
            clip_grad_norm_(alone.parameters(), 1.0)
            optimizer.step()
    for weights, scale, types in results:
        assert (scale, types) == (1024 / 4, {computed_in})
        assert_equal(weights, dict(alone.state_dict()), atol=tolerance, check_dtype=False)
        assert_equal(weights, results[0][0], atol=0)


@pytest.mark.parametrize(
    ("dtype", "computed_in", "tolerance"), [(torch.float64, torch.float64, 1e-9), (torch.float32, torch.float16, 3e-3)]
)
def test_accumulation_with_mixed_precision(two_ranks, dtype, computed_in, tolerance):
    check_mixed_precision(two_ranks(with_mixed_precision, dtype), computed_in, tolerance, dtype)


def unfreezing(start):
    loader = in_order(cases(8))
    loader.load_state_dict({**loader.state_dict(), "epoch": start})
    train_one_epoch = functools.partial(train, batches=loader)
    return weights_of(
        follow(FREEZING, network=network(), loader=loader, epochs=5, train_one_epoch=train_one_epoch).model
    )


@pytest.mark.parametrize("start", [0, 3])
def test_freezing_and_unfreezing(two_ranks, start):
    alone = network()
    optimizer = torch.optim.AdamW(alone.parameters())
    for epoch in range(start, 5):
        alone.encoder.requires_grad_(epoch >= 2)
        train(alone, optimizer, joined(cases(8)))
    assert_equal(two_ranks(unfreezing, start), [dict(alone.state_dict())] * 2)


def averaging(folder):
    ema = follow(EMA, **prepared(cases(24), network())).ema
    with torch.no_grad():
        outputs = safeddp.gather([ema(batch["image"]) for batch in safeddp.eval_loader(cases(3, seed=1))])
    safeddp.save_checkpoint(folder / "last.pt", {"ema": ema})
    restored = torch.optim.swa_utils.AveragedModel(network())
    safeddp.load_checkpoint(folder / "last.pt", into={"ema": restored})
    return torch.cat(outputs), restored.eval()(joined(cases(3, seed=1))[0]["image"]).detach()


def test_a_moving_average(two_ranks, tmp_path):
    alone, average = network(), {}
    optimizer = sgd(alone)
    for batch in joined(cases(24)):
        train(alone, optimizer, [batch])
        average = {name: 0.99 * average.get(name, each) + 0.01 * each for name, each in alone.state_dict().items()}
    alone.load_state_dict(average)
    expected = alone.eval()(joined(cases(3, seed=1))[0]["image"])
    assert_equal(two_ranks(averaging, tmp_path), [(expected, expected)] * 2)


def stopping_early(folder, count):
    given = prepared(cases(12), network())
    given["val_loader"] = safeddp.eval_loader(cases(count, seed=1), 2)
    given["train_one_epoch"] = functools.partial(train, batches=given["loader"])
    made = follow(PLATEAU, epochs=50, folder=folder, **given)
    return made.epoch, made.best, made.optimizer.param_groups[0]["lr"], weights_of(made.model)


@pytest.mark.parametrize("count", [2, 7])  # a rank with no case, and uneven ranks with a short batch
def test_a_plateau_schedule_and_early_stopping(three_ranks, tmp_path, count):
    alone, losses, states = network(), [], []
    optimizer = sgd(alone)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    while len(losses) < 6 or min(losses[-5:]) < min(losses[:-5]):
        train(alone.train(), optimizer, joined(cases(12), 6))
        losses.append(loss_of(alone.eval(), default_collate(cases(count, seed=1))).item())
        states.append({name: each.clone() for name, each in alone.state_dict().items()})
        scheduler.step(losses[-1])
    rate = optimizer.param_groups[0]["lr"]
    assert len(losses) < 50 and rate < 0.1
    assert_equal(three_ranks(stopping_early, tmp_path, count), [(len(losses) - 1, min(losses), rate, states[-1])] * 3)
    assert_equal(dict(torch.load(tmp_path / "best.pt")["model"]), states[losses.index(min(losses))])


def skipping():
    data = cases(16)
    data[5]["image"][0] = torch.nan  # on rank 1
    return weights_of(follow(NAN, **prepared(data, network())).model)


def test_skipping_a_nan_step(two_ranks):
    alone = network()
    optimizer = sgd(alone)
    for batch in joined(cases(16)[:4] + cases(16)[8:]):
        optimizer.zero_grad()
        loss_of(alone, batch).backward()
        clip_grad_norm_(alone.parameters(), 1.0)
        optimizer.step()
    assert_equal(two_ranks(skipping), [dict(alone.state_dict())] * 2)


def denoising():
    model, inputs = safeddp.prepare(network()), []
    model.module.register_forward_pre_hook(lambda layer, args: inputs.append(args[0]))
    try:
        made = follow(NOISE, seed=7, dataset=cases(15), model=model, optimizer=sgd(model))
    finally:
        monai.utils.set_determinism(None)
    again = safeddp.train_loader(made.train_set, batch_size=2, seed=7)
    return made.train_set.indices, [batch["image"] for batch in again], inputs, weights_of(model)


def test_different_noise_on_each_rank(two_ranks):
    splits, images, inputs, weights = zip(*two_ranks(denoising), strict=True)
    assert splits[0] == splits[1]
    alone, generators = network(), [torch.Generator().manual_seed(seed) for seed in (7, 8)]
    optimizer = sgd(alone)
    for step in range(3):
        noise = torch.cat([torch.randn(2, 3, generator=each, dtype=torch.float64) for each in generators])
        noisy = torch.cat([own[step] for own in images]) + noise
        assert_equal(torch.cat([own[step] for own in inputs]), noisy)
        train(alone, optimizer, [{"image": noisy, "label": noise}])
    assert_equal(weights, [dict(alone.state_dict())] * 2)


def scans(count, seed=0):
    values = torch.randn(count, 2, 2, 6, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return [
        {"name": f"case, {index}", "image": image, "label": (image + noise > 0).double()}
        for index, (image, noise) in enumerate(values)
    ]


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).double()


def writing_rows(folder, count):
    follow(CSV, model=safeddp.prepare(segmenter()), val_loader=safeddp.eval_loader(scans(count), 2), folder=folder)


def dice_of(model, scan):
    masks = model.eval()(scan["image"][None])[0] > 0
    return [f1_score(label.flatten(), mask.flatten()) for mask, label in zip(masks, scan["label"], strict=True)]


@pytest.mark.parametrize("count", [2, 7])
def test_a_per_case_csv(three_ranks, tmp_path, count):
    three_ranks(writing_rows, tmp_path, count)
    header, *rows = csv.reader((tmp_path / "dice.csv").read_text().splitlines())
    assert header == ["case", "liver", "tumor"]
    assert [(name, [float(each) for each in scores]) for name, *scores in rows] == [
        (scan["name"], pytest.approx(dice_of(segmenter(), scan), abs=1e-6)) for scan in scans(count)
    ]


def cross_validation(folder, epochs=2):
    def validate(model, loader):
        with torch.no_grad():
            return [loss_of(model.eval(), batch).item() for batch in loader]

    def make_network():
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()

    data = [{"image": each["image"], "label": each["label"]} for each in cases(15)]
    steps = {"train_one_epoch": train, "validate": validate, "make_network": make_network}
    return {"cases": data, "folds": 3, "epochs": epochs, "folder": folder, **steps}


def folds_together(folder, epochs=2):
    return list(map(safeddp.gather, follow(FOLDS, **cross_validation(folder, epochs)).scores))


def test_cross_validation_equals_one_process_also_when_resumed(two_ranks, tmp_path):
    two_ranks(folds_together, tmp_path / "two", 1)
    assert_equal(two_ranks(folds_together, tmp_path / "two"), [folds_together(tmp_path / "one")] * 2)


def folds_apart(folder):
    return follow(FOLD_PER_GPU, **cross_validation(folder)).scores


def test_one_fold_per_gpu(two_ranks, tmp_path):
    given = cross_validation(tmp_path)
    torch.manual_seed(2)
    optimizer = torch.optim.AdamW((model := given["make_network"]()).parameters())
    for _ in range(2):
        training = [each for index, each in enumerate(given["cases"]) if index % 3 != 2]
        train(model, optimizer, torch.utils.data.DataLoader(training, 4, shuffle=True))
    first, second = two_ranks(folds_apart, tmp_path)
    assert (first, len(first), two_ranks.findings) == (second, 3, [])
    assert_equal(torch.load(tmp_path / "fold2.pt"), model.state_dict())


def logging_losses(folder):
    loader = in_order([{"loss": float(index)} for index in range(8)])
    follow(TENSORBOARD, loader=loader, epochs=2, folder=folder, train_step=lambda batch: batch["loss"].mean())


def test_tensorboard(two_ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    two_ranks(logging_losses, tmp_path)
    (file,) = tmp_path.iterdir()
    found = [(each.step, each.value) for each in EventAccumulator(str(file)).Reload().Scalars("loss")]
    assert found == [(1, 1.5), (2, 5.5), (3, 1.5), (4, 5.5)]


def sizes_of_bags():
    bags, val_bags = ([{"tiles": torch.zeros(each)} for each in sizes] for sizes in ([1, 50] * 40, [9, 3, 3, 3]))
    found = follow(BAGS, bags=bags, val_bags=val_bags)
    return [[batch["tiles"].numel() for batch in each] for each in (found.loader, found.val_loader)]


def test_bags_of_unequal_size(two_ranks):
    (first, first_share), (second, second_share) = two_ranks(sizes_of_bags)
    assert sum(ours != theirs for ours, theirs in zip(first, second, strict=True)) <= 2  # one in each sorted window
    assert (sorted(first + second), first_share, second_share) == ([1] * 40 + [50] * 40, [9], [3, 3, 3])


SHARDS = [range(0, 4), range(4, 6), range(6, 16), range(16, 22), range(22, 30)]


def streaming():
    data, model, seen = cases(30), safeddp.prepare(network()), []
    optimizer = sgd(model)

    def train_step(batch):
        seen.append((batch["index"].tolist(), batch["drawn"].flatten().tolist()))
        train(model, optimizer, [batch])

    def read_cases(shard):
        return ({**data[index], "drawn": torch.zeros(1)} for index in shard)

    transform = monai.transforms.Compose([monai.transforms.RandGaussianNoised("drawn", prob=1)])
    # A class that `exec` made cannot be sent to the forkserver of Python 3.14.
    with mock.patch("monai.data.DataLoader", functools.partial(monai.data.DataLoader, multiprocessing_context="fork")):
        follow(ITERABLE, shards=SHARDS, epochs=2, transform=transform, read_cases=read_cases, train_step=train_step)
    return seen, weights_of(model)


def test_iterable_data(two_ranks):
    (first, weights), (second, other_weights) = two_ranks(streaming)
    steps = [own + other for (own, _), (other, _) in zip(first, second, strict=True)]
    start = 0
    for epoch in range(2):
        order = random.Random(epoch).sample(SHARDS, len(SHARDS))
        lengths = [sum(map(len, order[rank::2])) // 2 for rank in range(2)]
        assert lengths[0] != lengths[1]
        used = [index for step in steps[start : start + min(lengths)] for index in step]
        assert len(set(used)) == len(used) == 4 * min(lengths)
        start += min(lengths)
    assert start == len(steps)
    drawn = [value for _, values in first + second for value in values]
    assert len(set(drawn)) == len(drawn)

    alone, data = network(), cases(30)
    train(alone, sgd(alone), [default_collate([data[index] for index in step]) for step in steps])
    assert_equal([weights, other_weights], [dict(alone.state_dict())] * 2)


TRAIN_JSON = {
    "imports": ["$import json", "$import pathlib", "$import torch"],
    "bundle_root": ".",
    "device": "$torch.device('cuda:0')",
    "network_def": {"_target_": f"{__name__}.segmenter"},
    "network": "$@network_def.to(@device)",
    "train": {
        "dataset": {"_target_": f"{__name__}.scans", "count": 8},
        "dataloader": {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 2, "shuffle": False},
        "trainer": {
            "_target_": "SupervisedTrainer",
            "device": "@device",
            "max_epochs": 2,
            "train_data_loader": "@train#dataloader",
            "network": "@network",
            "optimizer": {"_target_": f"{__name__}.sgd", "model": "@network"},
            "loss_function": {"_target_": "torch.nn.MSELoss"},
            "train_handlers": [{"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 2}],
        },
    },
    "validate": {
        "dataset": {"_target_": f"{__name__}.scans", "count": 3, "seed": 1},
        "dataloader": {"_target_": "DataLoader", "dataset": "@validate#dataset", "batch_size": 1, "shuffle": False},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@validate#dataloader",
            "network": "@network",
            "postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.0},
            "key_val_metric": {
                "dice": {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
            },
            "val_handlers": [
                {
                    "_target_": "CheckpointSaver",
                    "save_dir": "@bundle_root",
                    "save_dict": {"model": "@network"},
                    "save_key_metric": True,
                    "key_metric_filename": "model.pt",
                }
            ],
        },
    },
    "run": [
        "$@train#trainer.run()",
        "$pathlib.Path(@bundle_root, f'{torch.distributed.get_rank()}.json')"
        ".write_text(json.dumps(@validate#evaluator.state.metrics))",
    ],
}


def running_a_bundle(root):
    follow(BUNDLE, root=root)


def test_a_monai_bundle(two_ranks, tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/train.json").write_text(json.dumps(TRAIN_JSON))
    two_ranks(running_a_bundle, str(tmp_path))
    alone = segmenter()
    train(alone, sgd(alone), joined(scans(8)) * 2)
    assert_equal(dict(torch.load(tmp_path / "model.pt")), dict(alone.state_dict()))
    dice = torch.tensor([dice_of(alone, scan) for scan in scans(3, seed=1)]).mean().item()
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {"dice": pytest.approx(dice, abs=1e-6)}


STAND_IN = """
    import sys

    import torch
    import torch.distributed as dist


    def rank_main(rank, size, flags):
        was_launched = dist.is_initialized()
        dist.init_process_group("gloo", rank=rank, world_size=size)
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        print(f"{rank} {was_launched} {total} {flags}")
        dist.destroy_process_group()


    if __name__ == "__main__":
        size = int(sys.argv[sys.argv.index("-num_gpus") + 1])
        torch.multiprocessing.spawn(rank_main, args=(size, " ".join(sys.argv[1:])), nprocs=size, join=True)
"""


def test_the_nnunet_command_launches_a_stand_in_that_spawns_its_own_ranks(tmp_path):
    script = write_script(tmp_path, STAND_IN, "nnUNetv2_train")
    script.write_text(f"#!{sys.executable}{script.read_text()}")
    script.chmod(0o755)
    status, output = run_python("-m", *shlex.split(NNUNET), env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert status == 0, output
    assert all(f"{rank} True 3 1 2d 0 -num_gpus 2" in output for rank in range(2)), output


def test_a_rotated_patch_holds_no_padding_and_equals_stocks():
    image = 1 + torch.rand(1, 100, 90, 84)
    cases, load = [{"image": image, "label": (image > 1.5) + 1.0}], monai.transforms.Identityd("image")
    dataset = follow(ROTATION, cases=cases, load=load).dataset
    dataset.transform.transforms[2].padding_mode = "zeros", "zeros"
    stock, found = monai.data.CacheDataset(cases, dataset.transform, progress=False), []
    for each in dataset, stock:
        dataset.transform.set_random_state(0)
        found.append([{key: patch.as_tensor() for key, patch in each[0][0].items()} for _ in range(12)])
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert all(patch["label"].shape == (1, 32, 32, 32) and patch["label"].min() == 1 for patch in found[0])
