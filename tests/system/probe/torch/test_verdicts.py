"""The results and coverage gaps that the probe records give `explain` the correct verdict."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.recordings import find_nodes, get_last_recording
from tests.support.torch_programs import build_perceptron, make_batches, record_program, train
from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.probe.torch import attach

BATCHES = make_batches(2)
HOST_READS = {
    "item": lambda loss: loss.item(),
    "numpy": lambda loss: loss.detach().cpu().numpy(),
    "asarray": np.asarray,
    "tolist": lambda loss: loss.tolist(),
    "str": str,
    "format": "{:.3f}".format,
}


@pytest.mark.parametrize("read", HOST_READS)
def test_nan_validation_loss_that_the_program_reads_is_harmful(health_broker, read):
    def run_program(model, probe):
        train(model, BATCHES[:1])
        with torch.no_grad():
            loss = nn.functional.cross_entropy(model(BATCHES[1]), torch.full((5,), -100))
        return HOST_READS[read](loss)

    recording, _ = record_program(health_broker, run_program, build_perceptron)
    assert "nll_loss_forward:0" in recording.run(1).kind.fetches
    assert explain(recording).verdict == "harm"


def test_torch_function_override_receives_the_original_read_method(health_broker):
    handlers = {torch.Tensor.tolist: lambda tensor: "overridden"}

    class TolistOverride(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function in handlers:
                return handlers[function](*args)
            return super().__torch_function__(function, types, args, kwargs)

    _, result = record_program(
        health_broker, lambda _, probe: torch.ones(2).as_subclass(TolistOverride).tolist()
    )
    assert result == "overridden"


def build_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("bias", "expected_verdict"), [(0.0, "clean"), (torch.nan, "harm")])
def test_nested_tensors_inside_transformer_encoder_are_no_gap(health_broker, bias, expected_verdict):
    (batch,), padding = make_batches(1, (2, 3, 4)), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()

    def run_program(model, probe):
        with torch.no_grad():
            nn.init.constant_(model.layers[0].linear2.bias, bias)
            return model(batch, src_key_padding_mask=padding)

    recording, _ = record_program(health_broker, run_program, build_encoder)
    assert [node.outputs for node in find_nodes(recording, op="_nested_tensor_from_mask")] == [(None,)]
    assert explain(recording).verdict == expected_verdict


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_output_of_transformer_encoder_is_a_gap(health_broker):
    batch = torch.nested.nested_tensor(make_batches(2, (3, 4)))
    model = build_encoder()
    with attach(health_broker.address, model=model), torch.no_grad():
        assert model(batch).is_nested
    assert explain(get_last_recording(health_broker)).verdict == "inconclusive"
