"""The verdict, the gaps and the graph divergence in the comparison view."""

import pytest
from playwright.sync_api import expect

from tests.browser.chromium import serve_replay
from tests.browser.dashboard import find_by_role
from tests.support.analysis.recording_builder import build_node, write_recording

FEED = build_node("x", "input", role="feed")
NODES = [FEED, build_node("tanh", "tanh", "x"), build_node("loss", "mean", "tanh")]
DROPOUT_NODES = [*NODES[:2], build_node("dropout", "dropout", "tanh"), build_node("loss", "mean", "dropout")]
VALUES = {"x": [1.0, 2.0], "tanh": [0.76, 0.96], "loss": 0.86}
DROPOUT_VALUES = {"x": [1.0, 2.0], "tanh": [0.76, 0.96], "dropout": [0.0, 1.92], "loss": 0.96}


@pytest.fixture(scope="module")
def replayed_variants(tmp_path_factory):
    store = tmp_path_factory.mktemp("diff") / "store"
    variants = {
        "baseline": ([VALUES] * 3, NODES),
        "identical": ([VALUES] * 3, NODES),
        "longer": ([VALUES] * 5, NODES),
        "dropout": ([DROPOUT_VALUES] * 3, DROPOUT_NODES),
    }
    ids = {name: write_recording(store, runs, nodes, ["loss"]).id for name, (runs, nodes) in variants.items()}
    with serve_replay(store) as url:
        yield url, ids


def test_comparison_shows_each_verdict_with_evidence(open_dashboard, replayed_variants):
    url, ids = replayed_variants
    dashboard = open_dashboard(url, recording=ids["baseline"], compare=ids["identical"])
    verdict, gaps = (
        find_by_role(dashboard.page, "status", "Result of the comparison"),
        find_by_role(dashboard.page, "article", "Gaps"),
    )
    expect(verdict).to_have_text("No difference in 9 pairs of entries over 3 runs.")
    expect(gaps).to_have_count(0)
    same_color = verdict.evaluate("element => getComputedStyle(element).color")

    find_by_role(dashboard.page, "combobox", "Recording B").select_option(ids["longer"])
    expect(verdict).to_contain_text("Inconclusive")
    expect(verdict).not_to_have_css("color", same_color)
    expect(gaps).to_contain_text("runs 3 to 4 of the second recording")
    expect(find_by_role(dashboard.page, "main", "Comparison")).not_to_contain_text("No difference")

    find_by_role(dashboard.page, "combobox", "Recording B").select_option(ids["dropout"])
    expect(verdict).to_contain_text("The graphs diverge: only the second runs dropout at train.py:3")
    expect(find_by_role(dashboard.page, "article", "Ops only in A")).to_contain_text("No op that only A runs")
    find_by_role(dashboard.page, "article", "Ops only in B").get_by_role("button", name="train.py:3").click()
    expect(dashboard.find_line(3)).to_have_attribute("aria-current", "true")
    expect(dashboard.find_line(3)).to_contain_text("dropout(...)")
