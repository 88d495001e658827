"""One of two ranks that train a model together: `two_ranks.py RANK RENDEZVOUS_FILE ADDRESS`."""

import sys

import torch
from torch import distributed, nn

from tfdbg_broker.probe.torch import attach


def build_model():
    torch.manual_seed(0)
    return nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()))


def train_model(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.arange(20.0).reshape(5, 4).add(step + 10 * rank).sin()).square().mean()
        loss.backward()
        total = torch.full((2,), rank + 1.0)
        distributed.all_reduce(total)
        losses.append(total.mul(loss).tolist())
        optimizer.step()
    return losses, [weight.tolist() for weight in model.parameters()]


rank, rendezvous, address = int(sys.argv[1]), sys.argv[2], sys.argv[3]
torch.set_num_threads(1)
distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
expected, model = train_model(build_model()), build_model()
with attach(address, model=model):
    assert train_model(model) == expected, "debugging changed the results"
distributed.destroy_process_group()
