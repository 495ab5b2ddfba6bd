"""Plain PyTorch under torchrun, with gpuguard.io/checkpoint-signal: SIGUSR1.

torchrun --standalone --nproc-per-node=2 pytorch.py DIRECTORY STEPS
"""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset


def end(finished):
    """Tells gpuguard the outcome. The exit code keeps "train && publish" from publishing an unfinished model."""
    if os.path.exists("/run/gpuguard/done"):
        with open("/run/gpuguard/done", "w") as fifo:
            print("finished" if finished else "interrupted", file=fifo)
    sys.exit(0 if finished else 143)


def main(directory, steps):
    interrupted = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: interrupted.set())
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    path, step = os.path.join(directory, "checkpoint.pt"), 0
    if os.path.exists(path):
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]

    data = TensorDataset(torch.randn(steps - step, 8), torch.randn(steps - step, 1))
    for x, y in DataLoader(data, num_workers=2):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        step += 1
        print(f"step {step}", flush=True)
        # The ranks must stop at one step, and those on other nodes get no signal.
        stop = torch.tensor(int(interrupted.is_set()))
        dist.all_reduce(stop)
        if stop:
            break

    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path + ".new")
        os.replace(path + ".new", path)
    dist.barrier()
    dist.destroy_process_group()
    # A rank that stopped for another rank's signal is interrupted too.
    end(finished=step >= steps)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
