"""The head in a LightningModule, through training in mixed precision and a checkpoint."""

import tempfile

import lightning
import noisy_digits
import torch
from noisy_digits import CLASSES, LinearLoss
from torch.utils.data import DataLoader

from student_ext import StudentLoss

train, _, test = noisy_digits.load()


class Classifier(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.backbone, self.head = noisy_digits.backbone(32), kind(CLASSES, 32)

    def training_step(self, batch):
        images, labels = batch
        return self.head(self.backbone(images), labels)

    def test_step(self, batch):
        images, labels = batch
        answers = self.head.logits(self.backbone(images)).argmax(1)
        self.log("accuracy", (answers == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


def accuracy_of(kind):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            max_epochs=20, precision="bf16-mixed", devices=1, logger=False, default_root_dir=folder
        )
        trainer.fit(Classifier(kind), DataLoader(train, 100, shuffle=True))
        last = trainer.checkpoint_callback.best_model_path
        loaded = Classifier.load_from_checkpoint(last, kind=kind)
        return trainer.test(loaded, DataLoader(test, 100))[0]["accuracy"]


accuracy = {"linear": accuracy_of(LinearLoss), "student": accuracy_of(StudentLoss)}
print("accuracy: linear head {linear:.1%}, Student head {student:.1%}".format(**accuracy))
