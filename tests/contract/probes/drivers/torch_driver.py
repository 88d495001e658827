"""The contract's program in PyTorch."""

from contextlib import nullcontext

import torch

from tests.contract.probes.program import INITIAL_WEIGHT, LEARNING_RATE, TrainingResult
from tests.support.recordings import NoProbe
from tfdbg_broker.probe.torch import attach


class TorchContractModel(torch.nn.Module):
    """Computes the loss of a batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(INITIAL_WEIGHT))

    def forward(self, features, indices):
        """Return the loss for the rows `indices` of `features`."""
        rows = torch.index_select(features, 0, indices)
        outputs = torch.sqrt(rows @ self.weight)
        return outputs.mean()


class TorchDriver:
    """Uses `attach`."""

    sqrt_op, gather_op, error_type, has_report_api = "sqrt", "index_select", IndexError, True

    def train(self, batches, **probe_options):
        """Train on `batches`, under a probe if there are `probe_options`."""
        model, losses = TorchContractModel(), []
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
        tensors = [tuple(map(torch.tensor, batch)) for batch in batches]
        with attach(model=model, **probe_options) if probe_options else nullcontext(NoProbe()) as probe:
            for features, indices in tensors:
                optimizer.zero_grad()
                loss = model(features, indices)
                loss.backward()
                probe.report(loss=loss)
                losses.append(loss.item())
                optimizer.step()
        return TrainingResult(losses, model.weight.detach().numpy())
