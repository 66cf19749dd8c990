"""Lightning's Trainer fits a small conv net, and validates it after each epoch."""

import lightning
import reporting
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Linear(64 * 5 * 5, 10)

    def forward(self, images):
        return self.head(self.features(images).flatten(1))

    def training_step(self, batch, _):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, _):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def digits(count):
    return TensorDataset(torch.rand(count, 1, 28, 28), torch.randint(10, (count,)))


training = DataLoader(digits(3200), batch_size=64, shuffle=True)
validation = DataLoader(digits(640), batch_size=64)
model = Classifier()
trainer = lightning.Trainer(max_epochs=8)
with reporting.loop(lambda: trainer.global_step / 400):
    trainer.fit(model, training, validation)
reporting.report(model.parameters(), updates=trainer.global_step)
