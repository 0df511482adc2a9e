"""Train a UNet with batch norm on a brain MRI under Lightning, on any number of GPUs or CPU ranks.

    python tutorials/lightning_segmentation.py --nprocs 2

safeddp adds the strategy, and makes the loss and the metric cover all ranks. The data is that of swinunetr.py, so the
Dice has no clinical meaning.
"""

import argparse
import tempfile
from pathlib import Path

import lightning
import torch
from monai.data import CacheDataset, DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks import one_hot
from monai.networks.nets import UNet
from swinunetr import PATCH, augmentation, preprocessing
from tutorial_data import brain_slabs

import safeddp
from safeddp.lightning import SafeDDPStrategy


class Segmenter(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.classes = classes
        self.net = UNet(3, 1, classes, channels=(8, 16, 32), strides=(2, 2), num_res_units=1, norm="batch")
        self.loss = safeddp.sync_loss(DiceCELoss(to_onehot_y=True, softmax=True, batch=True))
        self.dice = DiceMetric(include_background=False)

    def training_step(self, batch):
        return self.loss(self.net(batch["image"]).float(), batch["label"])

    def validation_step(self, batch):
        prediction = sliding_window_inference(batch["image"], PATCH, 4, self.net).argmax(dim=1, keepdim=True)
        self.dice(one_hot(prediction, self.classes), one_hot(batch["label"], self.classes))

    def on_validation_epoch_end(self):
        self.log("dice", safeddp.aggregate(self.dice).item(), prog_bar=True, sync_dist=True)
        self.dice.reset()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nprocs", type=int, default=min(torch.cuda.device_count(), 2) or 2, help="1 or 2 ranks")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
    args = parser.parse_args()

    lightning.seed_everything(0)
    with tempfile.TemporaryDirectory() as folder:  # Lightning runs this script once per rank
        data = brain_slabs(Path(folder))
        train_set = CacheDataset(data.training, preprocessing() + augmentation(), progress=False)
        val_set = CacheDataset(data.validation, preprocessing(), progress=False)

    trainer = lightning.Trainer(
        strategy=SafeDDPStrategy(),
        devices=args.nprocs,
        precision="16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    last, model = args.out / "last.ckpt", Segmenter(data.classes)
    trainer.fit(
        model, DataLoader(train_set, shuffle=True), DataLoader(val_set), ckpt_path=last if last.exists() else None
    )
    trainer.save_checkpoint(last)
    (scores,) = trainer.validate(model, DataLoader(val_set), verbose=False)
    trainer.print(f"Validation Dice {scores['dice']:.3f}. Wrote last.ckpt to {args.out}")


if __name__ == "__main__":
    main()
