"""Hugging Face's Trainer, with gpuguard.io/checkpoint-signal: SIGUSR1.

python huggingface_trainer.py DIRECTORY STEPS
"""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class SaveOnSignal(TrainerCallback):
    def __init__(self):
        self.interrupted = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: self.interrupted.set())

    def on_step_end(self, args, state, control, **_):
        print(f"step {state.global_step}", flush=True)
        # The ranks must stop at one step, and those on other nodes get no signal.
        stop = torch.tensor(int(self.interrupted.is_set()), device=args.device)
        if dist.is_initialized():
            dist.all_reduce(stop)
        if stop:
            control.should_save = control.should_training_stop = True


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


def end(finished):
    """Tells gpuguard the outcome. The exit code keeps "train && publish" from publishing an unfinished model."""
    if os.path.exists("/run/gpuguard/done"):
        with open("/run/gpuguard/done", "w") as fifo:
            print("finished" if finished else "interrupted", file=fifo)
    sys.exit(0 if finished else 143)


def main(directory, steps):
    args = TrainingArguments(directory, max_steps=steps, save_steps=steps, dataloader_num_workers=2, disable_tqdm=True)
    data = torch.utils.data.StackDataset(x=torch.randn(10_000, 8), labels=torch.randn(10_000, 1))
    trainer = Trainer(Model(), args, train_dataset=data, callbacks=[SaveOnSignal()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(directory))
    # A launcher kills the other ranks when a rank fails, so no rank may exit before all have saved.
    trainer.accelerator.wait_for_everyone()
    end(finished=trainer.state.global_step >= steps)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
