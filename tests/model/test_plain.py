import collections
import copy
import dataclasses
import pickle

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import DataLoader, Dataset, MetaTensor, decollate_batch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from torch import nn
from torch.testing import assert_close

import safeddp

pytestmark = pytest.mark.internals
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Case:
    image: torch.Tensor


def unet():
    torch.manual_seed(0)
    return UNet(3, 1, 2, (2, 4), (2,), norm="batch")


def test_to_tensor_shares_memory_and_autograd():
    leaf = torch.ones(2, requires_grad=True)
    image = MetaTensor(leaf * 2)
    plain = safeddp.to_tensor(image)
    plain.sum().backward()
    assert type(plain) is torch.Tensor
    assert plain.data_ptr() == image.data_ptr()
    assert leaf.grad.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("wrap", "take"),
    [
        (lambda x: [0, x], lambda nest: nest[1]),
        (lambda x: ("a", {"b": [x]}), lambda nest: nest[1]["b"][0]),
        (lambda x: Pair(x, None), lambda nest: nest.first),
        (lambda x: collections.OrderedDict(a=x), lambda nest: nest["a"]),
        (lambda x: collections.defaultdict(list, a=x), lambda nest: nest["a"]),
        (lambda x: collections.UserDict(a=x), lambda nest: nest["a"]),
        (Case, lambda nest: nest.image),
    ],
)
def test_to_tensor_keeps_container_types_and_leaves_its_input(wrap, take):
    nest = wrap(MetaTensor(torch.ones(1)))
    plain = safeddp.to_tensor(nest)
    assert type(plain) is type(nest)
    assert (type(take(plain)), type(take(nest))) == (torch.Tensor, MetaTensor)
    assert safeddp.to_tensor(plain) is plain


class Recorder(nn.Module):
    def forward(self, first, *, named):
        self.seen = {type(first[0]), type(named["deep"][0])}
        return {"logits": named["deep"][0] * 2, "count": 3}


def test_no_meta_tensor_gets_in_and_geometry_comes_out_for_inference():
    label = MetaTensor(torch.ones(1, 1), meta={"name": "label"})
    image = MetaTensor(torch.ones(1, 1, 4, 4), meta={"name": "image"})
    model = safeddp.with_plain_inputs(Recorder())

    def call():
        return model([label], named={"deep": (image,)})["logits"]

    assert type(call()) is torch.Tensor
    assert model.seen == {torch.Tensor}
    with torch.no_grad():
        assert call().meta["name"] == "image"
    model.eval()
    assert call().meta["name"] == "image"
    assert model.seen == {torch.Tensor}


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("wrap", [safeddp.with_plain_inputs, safeddp.prepare])
def test_inverted_and_saved_predictions_equal_stock(tmp_path, wrap, windows):
    affine = np.array([[-1.3, 0, 0, 5], [0, 1.3, 0, -7], [0, 0, 2.0, 1], [0, 0, 0, 1]])
    nib.save(nib.Nifti1Image(np.random.default_rng(0).random((13, 11, 9), "float32"), affine), tmp_path / "scan.nii")
    load = T.LoadImaged("image", ensure_channel_first=True)
    transform = T.Compose([load, T.Spacingd("image", (1.5, 1.5, 1.5)), T.DivisiblePadd("image", 4)])

    def predict(model, name):
        batch = next(iter(DataLoader(Dataset([{"image": tmp_path / "scan.nii"}], transform))))
        with torch.no_grad():
            image = batch["image"]
            batch["pred"] = sliding_window_inference(image, 8, 2, model.eval()) if windows else model.eval()(image)
        case = decollate_batch(batch)[0]
        direct = T.SaveImage(print_log=False)(case["pred"], filename=tmp_path / f"{name}-direct")
        inverted = T.Invertd("pred", transform, orig_keys="image")(case)["pred"]
        T.SaveImage(print_log=False)(inverted, filename=tmp_path / f"{name}")
        assert direct.affine[0, 0] == -1.5
        return [nib.load(tmp_path / f"{name}{suffix}.nii.gz") for suffix in ("", "-direct")]

    ours, stock = predict(wrap(unet()), "ours"), predict(unet(), "stock")
    assert ours[0].shape == (13, 11, 9, 2)
    np.testing.assert_allclose(ours[0].affine, affine, atol=1e-6)
    for mine, theirs in zip(ours, stock, strict=True):
        np.testing.assert_array_equal(mine.get_fdata(), theirs.get_fdata())
        np.testing.assert_array_equal(mine.affine, theirs.affine)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "derive",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        torch.jit.script,
        lambda model: torch.compile(model, backend="eager"),
    ],
    ids=["deepcopy", "pickle", "script", "compile"],
)
@pytest.mark.parametrize("training", [True, False])
def test_a_changed_model_can_be_copied_scripted_and_compiled(derive, training):
    model = safeddp.with_plain_inputs(safeddp.convert_sync_batchnorm(unet())).train(training)
    assert list(model.state_dict()) == list(unet().state_dict())
    image = MetaTensor(torch.randn(2, 1, 4, 4, 4), meta={"name": "scan"})
    output = derive(model)(image)
    assert_close(safeddp.to_tensor(output), unet().train(training)(image.as_tensor()))
    if derive is not torch.jit.script:
        assert getattr(output, "meta", {}).get("name") == (None if training else "scan")


@pytest.mark.parametrize("wrap", [safeddp.with_plain_inputs, safeddp.prepare])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("build", [unet, lambda: unet().model], ids=["UNet", "Sequential"])
def test_the_model_compiles_once_and_as_one_graph(wrap, training, build):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    # torch starts tracing outside a bare Sequential, so there the stripping is a graph break.
    model = torch.compile(wrap(build().train(training)), backend=backend, fullgraph=build is unet)
    for name in "ab":
        image = MetaTensor(torch.randn(2, 1, 4, 4, 4), meta={"name": name})
        output = model(image)
        assert getattr(output, "meta", {}).get("name") == (None if training else name)
        assert_close(safeddp.to_tensor(output), build().train(training)(image.as_tensor()))
    assert len(graphs) == 1


def test_a_class_in_place_of_a_model_is_named():
    with pytest.raises(safeddp.SafeDDPError, match="got the class UNet"):
        safeddp.with_plain_inputs(UNet)
