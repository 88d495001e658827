"""`diff` on recordings of real PyTorch and Keras programs."""

import json
from pathlib import Path

import pytest

from tests.support.analysis import diff_programs
from tests.support.broker import Broker
from tests.support.cli_runner import run_command
from tests.support.clients import ClientProgram
from tfdbg_broker.analysis.diff import diff

SOURCE = Path(diff_programs.__file__)


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    return tmp_path_factory.mktemp("diff") / "store"


@pytest.fixture(scope="module")
def recordings(store_path):
    """Record every variant, with one process for each framework, and return the recordings by name."""
    launcher = f"import runpy; runpy.run_path({str(SOURCE)!r}, run_name='__main__')"
    keras_names = [name for name in diff_programs.VARIANTS if name.startswith("keras")]
    torch_names = [name for name in diff_programs.VARIANTS if name not in keras_names]
    with Broker(store_path.parent, "--record", store=store_path) as broker:
        for names in (torch_names, keras_names):
            with ClientProgram(store_path.parent, launcher, broker.address, *names) as program:
                program.finish(timeout=300)
        return dict(
            zip(
                torch_names + keras_names,
                broker.wait_for_recordings(len(diff_programs.VARIANTS)),
                strict=True,
            )
        )


@pytest.fixture
def run_diff(recordings, store_path):
    def run_in_store(name, other_name, *options):
        keys = ["--recording", recordings[name].id, "--recording", recordings[other_name].id]
        return run_command("diff", store_path, *keys, *options)

    return run_in_store


def find_lines(*markers):
    lines = SOURCE.read_text().splitlines()
    return [
        next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))
        for marker in markers
    ]


def get_divergent_lines(comparison):
    divergence = comparison.divergence
    return [[line.line for line in lines] for lines in (divergence.lines, divergence.other_lines)]


@pytest.mark.parametrize("name", ["perceptron", "keras", "scratch"])
def test_identical_programs_compare_same(run_diff, name):
    command = run_diff(name, f"{name}_again", "--json", "--rtol", 0)
    result = json.loads(command.out)
    assert (command.code, result["verdict"], result["gaps"]) == (0, "same", [])
    assert result["by_values"] > 100


def test_scratch_model_runs_scratch_ops(recordings):
    op_types = {node.op for node in recordings["scratch"].graph.nodes.values()}
    assert op_types >= {"mkldnn_rnn_layer", "rrelu_with_noise", "new_empty", "_ctc_loss", "_embedding_bag"}


@pytest.mark.parametrize(
    ("name", "other_name", "reason"),
    [
        ("keras", "perceptron", "different frameworks"),
        ("perceptron", "compiled", "torch.compile"),
        ("compiled", "compiled", "torch.compile"),
        ("keras", "keras_xla", "XLA"),
        ("perceptron", "longer", "runs 3 to 4 of the second recording"),
    ],
)
def test_incomplete_comparison_is_inconclusive(run_diff, name, other_name, reason):
    command = run_diff(name, other_name)
    assert command.code == 3
    assert command.out.startswith("Inconclusive")
    assert reason in command.out
    assert "No difference" not in command.out


def test_changed_constant_reports_its_line(recordings):
    comparison = diff(recordings["perceptron"], recordings["scaled"])
    assert (comparison.verdict, comparison.divergence) == ("different", None)
    assert [comparison.first.line] == find_lines("scale")


def test_equivalent_attention_diverges_without_difference(recordings):
    comparison = diff(recordings["eager_attention"], recordings["fused_attention"], rtol=1e-3)
    assert (comparison.verdict, comparison.first) == ("inconclusive", None)
    assert get_divergent_lines(comparison) == [find_lines("scores", "softmax"), find_lines("fused")]
    uncompared = comparison.unmatched.tensors + comparison.other_unmatched.tensors
    assert not [tensor for tensor in uncompared if ".grad" in tensor or ".update" in tensor]


def test_divergence_inside_library_call_reports_scopes(recordings):
    comparison = diff(recordings["eager_encoder"], recordings["fused_encoder"], rtol=1e-3)
    assert (comparison.verdict, comparison.first) == ("inconclusive", None)
    assert get_divergent_lines(comparison) == [find_lines("multi-head")] * 2
    assert comparison.divergence.other_lines[0].scopes == ["layers/0", "layers/1"]


@pytest.mark.parametrize(
    ("name", "other_name", "markers", "other_markers"),
    [
        ("perceptron", "dropout", [], ["dropout"]),
        ("dropout", "perceptron", ["dropout"], []),
        ("perceptron", "relu", ["activation"], ["activation"]),
        ("misscaled_attention", "fused_attention", ["scores", "softmax"], ["fused"]),
    ],
)
def test_difference_after_divergence_reports_only_divergent_lines(
    recordings, run_diff, name, other_name, markers, other_markers
):
    comparison = diff(recordings[name], recordings[other_name])
    assert comparison.verdict == "different"
    assert comparison.summary.startswith("The graphs diverge")
    assert get_divergent_lines(comparison) == [find_lines(*markers), find_lines(*other_markers)]
    command = run_diff(name, other_name)
    assert command.code == 1
    assert all(f"# {marker}" in command.out for marker in markers + other_markers)
    assert f"{SOURCE.name}:{comparison.first.line}" not in command.out


def test_extra_metric_is_not_paired_with_loss(recordings):
    comparison = diff(recordings["perceptron"], recordings["metric"])
    assert (comparison.verdict, comparison.renamed["mean:0"]) == ("inconclusive", "mean_1:0")
    assert get_divergent_lines(comparison) == [[], find_lines("metric")]


def test_difference_independent_of_divergence_reports_its_line(recordings):
    comparison = diff(recordings["scaled"], recordings["metric"])
    assert not comparison.divergence.precedes_difference
    assert [comparison.first.line] == find_lines("scale")


@pytest.mark.parametrize(("other_name", "layer"), [("keras_dropout", "dropout"), ("keras_relu", "dense")])
def test_keras_divergence_reports_changed_layer(recordings, other_name, layer):
    comparison = diff(recordings["keras"], recordings[other_name])
    assert (comparison.verdict, comparison.divergence.precedes_difference) == ("different", True)
    assert [line.scopes for line in comparison.divergence.other_lines] == [[f"sequential/{layer}"]]
