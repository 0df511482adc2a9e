"""The tutorials' images, read from installed packages, and the picture of a prediction. Nothing here is distributed.

The brain is the ICBM 152 Nonlinear Symmetric 2009a template and its tissue maps, from the Montreal
Neurological Institute (Collins et al. 1999; Fonov et al. 2009 and 2011), as nilearn ships it. The slide is
scikit-image's `immunohistochemistry`, colonic glands imaged at the Center for Microscopy and Molecular Imaging.
"""

import json
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np


class Data(NamedTuple):
    training: list
    validation: list
    channels: int
    classes: int


def brain_slabs(folder):
    """Cut the template into slabs from back to front, write them as NIfTI, and hold two out for validation."""
    from nilearn import datasets

    t1 = datasets.load_mni152_template(resolution=1)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata()
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata()
    tissue = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    volumes = {"image": t1, "label": nib.Nifti1Image(tissue, t1.affine)}

    folder.mkdir(parents=True, exist_ok=True)
    cases = []
    # The template is symmetric, so a held-out left or right half would be the mirror image of training data.
    for start in range(36, 196, 32):
        case = {"name": f"slab_{start:03}"}
        for key, volume in volumes.items():
            case[key] = str(folder / f"{key}_{case['name']}.nii.gz")
            if not Path(case[key]).exists():  # a file that is written again counts as a changed input
                unfinished = folder / f"unfinished-{uuid.uuid4()}.nii.gz"
                nib.save(volume.slicer[38:158, start : start + 32, 54:118], unfinished)
                unfinished.replace(case[key])
        cases.append(case)
    return Data(training=cases[::2] * 6, validation=cases[1::2], channels=1, classes=3)


def _read_json(path):
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read as JSON: {error}")
    return content if isinstance(content, dict) else {}


def _read_case(path, entry, needs_label=True):
    def locate(name):
        file = path.parent / Path(str(name).replace("\\", "/")).expanduser()
        if not file.is_file():
            sys.exit(f"{path} lists {name!r}, but {file} does not exist. Paths count from the datalist's folder.")
        return str(file.absolute())

    if not isinstance(entry, dict) or not entry.get("image") or (needs_label and not entry.get("label")):
        sys.exit(f'{path}: the entry {entry!r} needs an "image" (one file or a list){" and a label" * needs_label}.')
    images = [locate(name) for name in np.atleast_1d(entry["image"]).tolist()]
    label = {"label": locate(entry["label"])} if entry.get("label") else {}
    return {"image": images if len(images) > 1 else images[0], **label}


def read_cases(path, section):
    """Read one list of a Decathlon-style datalist. Its cases need no label."""
    content = _read_json(path)
    if not (isinstance(entries := content.get(section), list) and entries):
        lists = [name for name, each in content.items() if isinstance(each, list) and each]
        sys.exit(f"{path} has no list {section!r}. Choose one with --section: {', '.join(lists) or 'it has none'}.")
    return [_read_case(path, {"image": each} if isinstance(each, str) else each, needs_label=False) for each in entries]


def read_datalist(path):
    """Read a Decathlon-style datalist. Without a "validation" list, every fifth training case is held out."""
    content = _read_json(path)
    if not content.get("training"):
        sys.exit(f'{path} needs a "training" list of {{"image": ..., "label": ...}} entries.')
    training = [_read_case(path, entry) for entry in content["training"]]
    validation = [_read_case(path, entry) for entry in content.get("validation") or []]
    if not validation:
        training, validation = [case for index, case in enumerate(training) if index % 5], training[::5]
    if not training:
        sys.exit(f"{path} lists one case, but training and validation need one each.")

    images = np.atleast_1d(training[0]["image"])
    channels = sum(int(np.prod(nib.load(image).shape[3:])) for image in images)
    for index, case in enumerate(validation):  # numbered, since many data sets call every file image.nii.gz
        case["name"] = f"{index:03}_{Path(np.atleast_1d(case['image'])[0]).name.partition('.')[0]}"
    highest = max(int(np.asarray(nib.load(case["label"]).dataobj).max()) for case in training + validation)
    return Data(training, validation, channels, classes=max(highest + 1, 2))


def save_picture(image, truth, prediction, classes, path):
    """Draw the slice with the most foreground, across the volume's thinnest axis."""
    from matplotlib.figure import Figure

    given = {"image": image, "truth": truth, "prediction": prediction}
    volumes = {title: np.asarray(volume[0]) for title, volume in given.items() if volume is not None}
    axis = int(np.argmin(volumes["image"].shape))
    index = int(np.moveaxis(volumes.get("truth", volumes["prediction"]) > 0, axis, 0).sum(axis=(1, 2)).argmax())
    figure = Figure(figsize=(4 * len(volumes), 3.5), layout="constrained")
    for axes, (title, volume) in zip(figure.subplots(1, len(volumes)), volumes.items(), strict=True):
        colours = {"cmap": "gray"} if title == "image" else {"cmap": "viridis", "vmin": 0, "vmax": classes - 1}
        axes.imshow(volume.take(index, axis).T, origin="lower", interpolation="nearest", **colours)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path)


def slide_bags(tile=32):
    """Return training and validation bags of 3 to 8 tiles, from the left and the right half of the slide.

    The labels are computed from the stain, not given by a pathologist: a tile is positive if its mean DAB (brown)
    signal is in the slide's top third, and a bag is positive if any of its tiles is. One training bag in five is
    positive, and one validation bag in two.
    """
    from skimage import color, data

    slide = data.immunohistochemistry()
    grid = slide.shape[0] // tile
    tiles = slide.reshape(grid, tile, grid, tile, 3).transpose(2, 0, 4, 1, 3).reshape(-1, 3, tile, tile)
    stain = color.rgb2hed(tiles, channel_axis=1)[:, 2].mean(axis=(1, 2))
    positive = stain > np.quantile(stain, 2 / 3)
    random = np.random.default_rng(0)

    def bags(region, count, one_in):
        for index in range(count):
            chosen = random.choice(region[~positive[region]], random.integers(3, 9), replace=False)
            if index % one_in == 1:
                stained = random.integers(1, 3)
                chosen[:stained] = random.choice(region[positive[region]], stained, replace=False)
            yield {"image": tiles[random.permutation(chosen)], "label": np.float32([positive[chosen].any()])}

    left, right = np.split(np.arange(len(tiles)), 2)
    return list(bags(left, 400, one_in=5)), list(bags(right, 101, one_in=2))
