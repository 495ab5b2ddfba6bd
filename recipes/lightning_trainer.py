"""Lightning, with gpuguard.io/checkpoint-signal: SIGTERM.

python lightning_trainer.py DIRECTORY STEPS
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        print(f"step {self.global_step + 1}", flush=True)
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def end(finished):
    """Tells gpuguard the outcome. The exit code keeps "train && publish" from publishing an unfinished model."""
    if os.path.exists("/run/gpuguard/done"):
        with open("/run/gpuguard/done", "w") as fifo:
            print("finished" if finished else "interrupted", file=fifo)
    sys.exit(0 if finished else 143)


def main(directory, steps):
    # Lightning turns SIGTERM into an exception between two batches, and saves only if asked to.
    saver = OnExceptionCheckpoint(directory)
    trainer = lightning.Trainer(max_steps=steps, callbacks=[saver], logger=False, enable_progress_bar=False)
    data = DataLoader(TensorDataset(torch.randn(steps, 8), torch.randn(steps, 1)), num_workers=2)
    try:
        trainer.fit(Model(), data, ckpt_path=saver.ckpt_path if os.path.exists(saver.ckpt_path) else None)
    except SIGTERMException:
        # Left alone, this exception would end the program with the exit code 0.
        end(finished=False)
    end(finished=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
