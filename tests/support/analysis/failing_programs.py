"""PyTorch programs that crash, train on an unobserved thread, or run on several ranks."""

import contextlib
import importlib
import math
import multiprocessing
import sys
import threading
from pathlib import Path

import torch
from torch import nn

from tfdbg_broker.probe.torch import attach

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
LIBRARY_SOURCE = """\
import torch


class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.log())


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        model(batch).mean().backward()
        optimizer.step()
"""


def train_model(model, compute_loss):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        optimizer.zero_grad()
        compute_loss(step).backward()
        optimizer.step()


def run_invalid_index(address):
    model = nn.Embedding(5, 2)

    def compute_loss(step):
        return model(torch.tensor([1, 0, 3 * step])).sum()  # raises IndexError

    with contextlib.suppress(IndexError), attach(address, model=model, label="invalid index"):
        train_model(model, compute_loss)


def run_shape_error_after_a_mask(address):
    model = nn.Linear(4, 4)

    def compute_loss(step):
        return (model(X).masked_fill(X > 1, -math.inf) + torch.zeros(4 + step)).exp().sum()

    with contextlib.suppress(RuntimeError), attach(address, model=model, label="shape error"):
        train_model(model, compute_loss)


def run_on_another_thread(address):
    model = nn.Linear(4, 4)
    with attach(address, model=model, label="thread"):
        thread = threading.Thread(target=train_model, args=(model, lambda step: model(X).log().sum()))
        thread.start()
        thread.join()


def run_library_model(address, directory):
    packages = directory / "site-packages"
    packages.mkdir()
    (packages / "model_library.py").write_text(LIBRARY_SOURCE)
    sys.path.append(str(packages))
    library = importlib.import_module("model_library")
    model = nn.Sequential(library.Model(4, 1))
    with attach(address, model=model, label="library"):
        library.fit(model, [X.abs(), X])  # calls the library


def run_rank(address, directory, rank):
    torch.distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))

    def compute_loss(step):
        return model((X.abs() * ((rank, step) != (1, 2))).log()).square().mean()  # fails on rank 1

    with attach(address, model=model, label=f"worker {rank}"):
        train_model(model, compute_loss)
    torch.distributed.destroy_process_group()


def main(address, job_address, directory):
    torch.set_num_threads(1)
    # The ranks fork before this process has a gRPC channel or an autograd thread. They have their own
    # broker, since this process is their parent and its recordings would count as part of their job.
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=run_rank, args=(job_address, directory, rank), daemon=True)
        for rank in range(2)
    ]
    for process in ranks:
        process.start()
    run_invalid_index(address)
    run_shape_error_after_a_mask(address)
    run_on_another_thread(address)
    run_library_model(address, directory)
    for process in ranks:
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
