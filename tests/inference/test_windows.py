"""sliding_window_inference against MONAI's."""

import weakref

import monai.inferers
import pytest
import scipy.ndimage
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import MetaTensor, decollate_batch, list_data_collate
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import safeddp
from tests.helpers import failure

pytestmark = pytest.mark.internals
stock = monai.inferers.sliding_window_inference


def predict(windows):
    """It depends on the whole window, and on the place in it."""
    spatial = tuple(range(2, windows.dim()))
    return torch.cat([windows - windows.mean(spatial, keepdim=True), windows.cumsum(-1), windows.cumsum(2).sin()], 1)


PREDICTORS = {
    "tensor": predict,
    "tuple": lambda x: (predict(x), x * 2),
    "dict": lambda x: {"seg": predict(x), "aux": x.flip(-1)},
}


@st.composite
def calls(draw):
    axes = draw(st.integers(2, 3))
    size, roi = (
        draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes)) for low, high in ((3, 13), (2, 6))
    )
    options = {
        "overlap": draw(st.sampled_from([0, 0.25, 0.5, 0.8, (0.5, 0, 0.25)[:axes]])),
        "mode": draw(st.sampled_from(["constant", "gaussian"])),
        "padding_mode": (padding := draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))),
        "cval": 3.0 * (padding == "constant"),
    }
    roi[0] = draw(st.sampled_from([roi[0], roi[0], -1]))
    shape = draw(st.integers(1, 2)), draw(st.integers(1, 2)), *size
    return shape, roi, draw(st.integers(1, 5)), draw(st.sampled_from(list(PREDICTORS))), options


def volume(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def compare(call, device="cpu", **new):
    shape, roi, batch, kind, options = call
    arguments = volume(*shape).to(device), roi, batch, PREDICTORS[kind]
    expected = stock(*arguments, **options)
    assert_close(safeddp.sliding_window_inference(*arguments, **options, **new), new.get("finish", same)(expected))


def same(outputs):
    return outputs


def labels(outputs):
    first = outputs["seg"] if isinstance(outputs, dict) else outputs[0] if isinstance(outputs, tuple) else outputs
    return {"label": (first[:, :1] > 0.01), "best": first.amax(1)}


@settings(max_examples=150)
@given(calls(), st.sampled_from([same, labels]))
def test_it_equals_monais(call, finish):
    compare(call, finish=finish)


@settings(max_examples=40)
@given(call=calls(), options=st.sampled_from([{}, {"finish": labels}]))
def test_three_ranks_equal_monais(on_ranks, call, options):
    on_ranks(3)(lambda: compare(call, across_ranks=True, **options))


def windows_of_a_rank():
    seen = []
    safeddp.sliding_window_inference(
        volume(1, 1, 8, 28), (8, 4), 2, lambda x: seen.append(len(x)) or x, 0, across_ranks=True
    )
    return sum(seen)


def test_the_ranks_divide_the_windows(three_ranks):
    assert three_ranks(windows_of_a_rank) == [3, 2, 2]


def test_monais_other_options():
    def predictor(x, places, gain, condition, shift):
        return x * gain + condition + shift + torch.tensor([each[2].start for each in places]).view(-1, 1, 1, 1)

    image, weights = volume(2, 1, 9, 3), volume(4, 4).abs() + 0.1
    positional = (4, 4), 3, predictor, 0.5, "constant", 0.125, "constant", 0, "cpu", "cpu", False, weights, None, None
    arguments, options = (image, *positional, -1, True, 2), {"condition": image.flip(2), "shift": 1}
    assert_close(safeddp.sliding_window_inference(*arguments, finish=same, **options), stock(*arguments, **options))


def test_with_neither_option_it_is_monais_call():
    arguments = volume(1, 1, 8, 8).requires_grad_(), 4, 2, nn.AvgPool2d(2)
    found = safeddp.sliding_window_inference(*arguments)
    assert (torch.equal(found, stock(*arguments)), found.requires_grad) == (True, True)


def test_invertd_puts_the_labels_on_the_inputs_grid():
    transform = T.Compose([T.Spacingd("image", (1.5, 0.7, 1)), T.Orientationd("image", "LPS", labels=None)])
    batch = list_data_collate([transform({"image": MetaTensor(volume(1, 9, 8, 7).float(), affine=torch.eye(4))})])
    finish = T.AsDiscrete(argmax=True, dim=1, dtype=torch.uint8)
    batch["ours"] = safeddp.sliding_window_inference(batch["image"], 4, 2, predict, finish=finish)
    batch["stock"] = finish(stock(batch["image"], 4, 2, predict))
    assert (batch["ours"].dtype, batch["ours"].is_batch) == (torch.uint8, True)
    case = T.Invertd(["ours", "stock"], transform, orig_keys="image")(decollate_batch(batch)[0])
    assert (case["ours"].shape, torch.equal(case["ours"], case["stock"])) == ((1, 9, 8, 7), True)
    assert_close(case["ours"].affine, torch.eye(4).double())


class Peak(TorchDispatchMode):
    """Follows the bytes of the tensors that operators make."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(each.nbytes() for each in self.live))
        return result


def test_with_finish_a_longer_volume_adds_only_its_labels():
    def peak(length):
        image = torch.rand(1, 1, 12, length)
        with Peak() as mode:
            safeddp.sliding_window_inference(
                image, 8, 1, lambda x: torch.cat([x, 1 - x], 1).repeat(1, 16, 1, 1), finish=lambda x: x.argmax(1).byte()
            )
        return mode.peak

    assert peak(2000) - peak(1208) == 12 * (2000 - 1208)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"finish": lambda x: x > x.mean()}, "does not work voxel by voxel"),
        ({"finish": nn.AvgPool2d(3, 1, 1)}, "does not work voxel by voxel"),
        ({"finish": lambda x: x.sub_(x.amax())}, "does not work voxel by voxel"),
        (
            {"finish": T.AsDiscrete(argmax=True), "inputs": volume(1, 1, 24, 8), "predictor": lambda x: x[:1]},
            "predictor must",
        ),
        ({"finish": T.AsDiscrete(argmax=True)}, "use x.argmax(1)"),
        ({"finish": T.Activations(softmax=True)}, "use x.argmax(1)"),
        ({"finish": lambda x: x[0]}, "finish must return tensors of shape [1, channels"),
        ({"finish": lambda x: x.numpy()}, "but it gave a ndarray"),
        ({"predictor": nn.AvgPool2d(2)}, "For outputs of another scale"),
        ({"buffer_steps": 2}, "no process_fn or buffer_steps"),
        ({"inputs": volume(1, 24, 8)}, "needs inputs with 4 axes"),
        ({"inputs": torch.ones(1, 1, 9, 9).byte()}, "must be a tensor of floats"),
        ({"overlap": 1}, "overlap must be"),
    ],
)
def test_what_cannot_be_done_by_bands_is_refused(options, message):
    call = {"inputs": volume(1, 1, 24, 8), "roi_size": (8, 8), "sw_batch_size": 2, "predictor": predict, "finish": same}
    assert message in failure(safeddp.sliding_window_inference, **{**call, **options})


def test_a_finish_that_is_right_only_on_background_is_refused():
    image = torch.cat([torch.zeros(1, 1, 160, 80), volume(1, 1, 320, 80)], 2)
    found = failure(safeddp.sliding_window_inference, image, 80, 1, same, finish=lambda x: x > x.mean())
    assert "does not work voxel by voxel" in found


def largest_component(image):
    components = torch.from_numpy(scipy.ndimage.label(image)[0])
    return (components == components[components > 0].bincount(minlength=1).argmax()) * image


@pytest.mark.parametrize("transform", [largest_component, lambda x: x > 0.7 * x.max()])
def test_so_is_one_on_two_small_lesions(transform):
    image = torch.zeros(1, 1, 320, 80)
    image[..., 41:47, 9:15], image[..., 250:254, 9:13] = 1, 1
    image[..., 41:44, 9:15] *= 1 if transform is largest_component else 2
    found = failure(
        safeddp.sliding_window_inference, image, 32, 1, same, finish=lambda x: torch.stack([*map(transform, x)])
    )
    assert "does not work voxel by voxel" in found


def disagreements():
    rank, image = dist.get_rank(), volume(1, 1, 12, 8)
    norm = safeddp.convert_sync_batchnorm(nn.BatchNorm2d(1).double())
    changes = [
        {"inputs": image.flip(2) if rank else image},
        {"inputs": image[:, :, : 12 - rank]},
        {"overlap": 0.5 * rank},
        {"finish": same if rank else None},
        {"predictor": lambda x: x / (1 // (1 - rank))},
        {"predictor": norm},
        {"inputs": image if rank else None},
    ]
    call = {"inputs": image, "roi_size": 4, "sw_batch_size": 1, "predictor": same, "across_ranks": True}
    return [failure(safeddp.sliding_window_inference, **{**call, **each}) for each in changes]


def test_ranks_that_disagree_or_fail_all_get_one_error(two_ranks):
    first, second = two_ranks(disagreements)
    assert first == second
    expected = [
        "checksum",
        "[1, 1, 11, 8]",
        "same overlap",
        "same finish",
        "ZeroDivision",
        "is collective",
        "a NoneType",
    ]
    assert [words in text for words, text in zip(expected, first, strict=True)] == [True] * 7, first


def test_windows_that_are_cut_into_several_bands(three_ranks):
    call = (2, 1, 90, 11), [40, 8], 3, "dict", {"mode": "gaussian"}
    three_ranks(lambda: [compare(call, finish=labels, across_ranks=each) for each in (False, True)])
