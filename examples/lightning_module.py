"""The head in a LightningModule, through training and a checkpoint."""

import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from student_ext import StudentLoss

CLASSES = 10


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(32, 16)
        self.head = StudentLoss(CLASSES, 16)

    def on_train_epoch_start(self):
        # Options can change between steps. A checkpoint records the form.
        self.head.form = "paper" if self.current_epoch == 0 else "bounded"

    def training_step(self, batch):
        inputs, labels = batch
        return self.head(self.backbone(inputs), labels)

    def validation_step(self, batch):
        inputs, labels = batch
        rank = self.head.label_rank(self.backbone(inputs), labels)
        self.log("accuracy", (rank == 0).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


torch.manual_seed(0)
labels = torch.randint(CLASSES, (800,))
inputs = torch.randn(CLASSES, 32)[labels] + torch.randn(800, 32) / 2
train = DataLoader(TensorDataset(inputs[:600], labels[:600]), 32, shuffle=True)
validation = DataLoader(TensorDataset(inputs[600:], labels[600:]), 200)

with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        max_epochs=3, precision="bf16-mixed", devices=1, logger=False, default_root_dir=folder
    )
    trainer.fit(Classifier(), train, validation)
    loaded = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    accuracy = trainer.validate(loaded, validation)[0]["accuracy"]
