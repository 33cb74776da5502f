"""A small language model for Lightning, whose every step depends only on the checkpoint."""

import logging

import lightning.pytorch
import torch

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
SCORES = [5.0, 3.0, 4.0, 1.0, 6.0, 2.0, 7.0, 8.0]


def model_of(package=lightning.pytorch, width=16):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layer = torch.nn.TransformerEncoderLayer(width, 2, width, dropout=0, batch_first=True)
            self.net = torch.nn.Sequential(
                torch.nn.Embedding(50, width), layer, torch.nn.Linear(width, 50)
            )
            self.losses = {}

        def training_step(self, batch, index):
            generator = torch.Generator().manual_seed(self.global_step * 2 + self.global_rank)
            words = torch.randint(50, (4, 8), generator=generator).to(self.device)
            # Flat, since on a GPU the loss of a batch of rows is summed in no fixed order.
            scores, wanted = self.net(words).flatten(0, 1), words.roll(1, 1).flatten()
            loss = torch.nn.functional.cross_entropy(scores, wanted)
            self.losses[self.global_step + 1] = loss.item()
            self.log("score", SCORES[self.global_step % len(SCORES)])
            return loss

        def test_step(self, batch, index):
            pass

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(1000))

        def test_dataloader(self):
            return torch.utils.data.DataLoader(range(1))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Model()


def trainer_of(
    folder, plugin, steps, *callbacks, package=lightning.pytorch, trainer=None, **saving
):
    saving = {"filename": "{step}", "every_n_train_steps": 1} | saving
    options = {"accelerator": "cpu", "devices": 1} | (trainer or {})
    return package.Trainer(
        plugins=[plugin] if plugin else None,
        callbacks=[package.callbacks.ModelCheckpoint(folder, **saving), *callbacks],
        max_steps=steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
