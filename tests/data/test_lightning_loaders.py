import lightning
import torch

from tests.data.datasets import Filled, usage


class Keeper(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.kept, self.descriptors = [], []

    def validation_step(self, batch, index):
        self.kept.append(batch)
        self.descriptors.append(usage()[0])


def test_batches_that_lightning_draws_cost_no_descriptor(protected):
    model = Keeper()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False)
    trainer.validate(model, torch.utils.data.DataLoader(Filled(50, 40_000), num_workers=2), verbose=False)
    assert [batch.mean().item() for batch in model.kept] == list(range(50))
    assert model.descriptors[-1] <= model.descriptors[0] + 2
