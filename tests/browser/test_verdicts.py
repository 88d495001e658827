"""The page shows exceptions and gaps, and never presents an inconclusive recording as clean."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser import stores
from tests.browser.chromium import serve_replay
from tests.browser.dashboard import find_by_role
from tfdbg_broker.health import compute_health
from tfdbg_broker.proto import events as ev

LIBRARY_FILE = "/venv/lib/python3.14/site-packages/transformers/modeling_t5.py"
FRAMES = (ev.Frame(stores.SOURCE_PATH, 1, "<module>", True), ev.Frame(LIBRARY_FILE, 2, "forward", False))
TOKEN_IDS = np.array([[3, 0, 120], [7, 7, 9]])
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1\n<img src=x onerror=alert(1)>\n'
MISSED_RUNS = "21 runs were not recorded."


def generate_graph(modified=False):
    yield ev.RecordingOpened("train.py", "torch", 1.8e9, rank=1)
    nodes = [
        stores.build_node("ids", "feed", role="feed"),
        stores.build_node("embedding", "embedding", "ids"),
    ]
    yield ev.GraphPart("graph", [*nodes, stores.build_node("loss", "mean", "embedding")])
    yield ev.Stacks(list(FRAMES), [(0, 1)], {"embedding": 0, "loss": 0})
    yield ev.SourceFile(stores.SOURCE_PATH, ["trainer.train()"], modified)
    yield ev.SourceFile(LIBRARY_FILE, ["def forward(self, ids):", "    return self.embed_tokens(ids)"])


def generate_run(embedding, loss):
    values = {"ids": np.ones(2), "embedding": embedding, "loss": loss}
    entries = [stores.build_entry(name, 0, np.float32(value)) for name, value in values.items()]
    return stores.build_run_events(0, entries, ev.RunKind(("graph",), fetches=("loss:0",)))


def generate_failure():
    inputs = (
        ev.OpInput(None, "float32", (100, 8)),
        ev.OpInput("ids:0", "int64", (2, 3), compute_health(TOKEN_IDS)),
    )
    yield ev.RunStarted(1, 1.8e9, ev.RunKind(("graph",)))
    yield ev.ProgramException(
        "IndexError", "index <b>out</b> of range", TRACEBACK, 1, FRAMES, "embedding", "embedding", inputs
    )
    yield ev.RunEnded(1, 1.8e9, complete=False)


@pytest.fixture(scope="module")
def verdict_replay(tmp_path_factory):
    store = tmp_path_factory.mktemp("verdicts") / "store"
    gaps = [ev.Notice("runs-missed", MISSED_RUNS, 21), ev.Notice("other-thread", "Another thread ran ops.")]
    cases = {
        "failed": [*generate_graph(modified=True), *generate_run(1, 1), *generate_failure()],
        "failed after harm": [*generate_graph(), *generate_run(np.nan, np.nan), *generate_failure()],
        "gaps": [*generate_graph(), *gaps, *generate_run(1, 1)],
        "gaps and a mask": [*generate_graph(), *gaps, *generate_run(-np.inf, 1)],
        "clean": [*generate_graph(), *generate_run(-np.inf, 1)],
    }
    recording_ids = {
        name: stores.write_events(store, name, events, "failed" if "failed" in name else "finished")
        for name, events in cases.items()
    }
    with serve_replay(store) as url:
        yield url, recording_ids


@pytest.fixture
def open_case(open_dashboard, verdict_replay):
    url, recording_ids = verdict_replay
    return lambda name: open_dashboard(url, recording=recording_ids[name])


def test_failed_recording_shows_exception_op_lines_and_inputs(open_case):
    dashboard = open_case("failed")
    expect(dashboard.status).to_contain_text("Failed")
    expect(find_by_role(dashboard.page, "combobox", "Recording")).to_contain_text("train.py (rank 1)")
    expect(dashboard.page.get_by_role("alert")).to_contain_text("Failed in run 1 on rank 1: IndexError")
    dashboard.click_button("Explain")
    card = find_by_role(dashboard.page, "article", "Exception")
    expect(card).to_contain_text("IndexError: index <b>out</b> of range")
    expect(card).to_contain_text("Raised by embedding")
    expect(card).to_contain_text("train.py:1trainer.train()")
    expect(card).to_contain_text("modified after its import")
    expect(find_by_role(card, "list", "Inputs of the failed op").get_by_role("listitem")).to_contain_text(
        ["float32 [100, 8], range not observed", "int64 [2, 3], min 0, max 120"]
    )
    card.get_by_text("Traceback", exact=True).click()
    expect(card.get_by_text("<img src=x onerror=alert(1)>")).to_be_visible()
    expect(find_by_role(dashboard.page, "article", "Verdict")).to_contain_text("Inconclusive")
    expect(dashboard.source).to_contain_text("modified after its import")

    find_by_role(card, "region", "Library line").get_by_role("button").click()
    expect(dashboard.source.locator("li[aria-current=true]")).to_contain_text("self.embed_tokens(ids)")
    expect(dashboard.source).not_to_contain_text("modified after its import")
    expect(dashboard.selected_node).to_contain_text("modeling_t5.py:2")


def test_harm_before_exception_shows_both(open_case):
    dashboard = open_case("failed after harm")
    expect(dashboard.page.get_by_role("alert")).to_contain_text(["Run 0 on rank 1:", "IndexError"])
    dashboard.click_button("Explain")
    finding = find_by_role(dashboard.page, "article", "Explanation")
    expect(finding).to_contain_text("Harmful, from run 0 on rank 1")
    expect(find_by_role(finding, "region", "Library line")).to_contain_text("self.embed_tokens(ids)")
    expect(find_by_role(dashboard.page, "article", "Exception")).to_contain_text("IndexError")


@pytest.mark.parametrize("name", ["gaps", "gaps and a mask"])
def test_inconclusive_recording_warns_and_lists_gaps(open_case, name):
    dashboard = open_case(name)
    expect(dashboard.page.get_by_role("alert")).to_contain_text("Inconclusive.")
    dashboard.click_button("Explain")
    expect(find_by_role(dashboard.page, "list", "Gaps").get_by_role("listitem")).to_contain_text(
        [MISSED_RUNS, "Another thread ran ops."]
    )
    expect(find_by_role(dashboard.page, "region", "Inspector")).not_to_contain_text("Harmless")
    dashboard.page.keyboard.press("Escape")
    expect(find_by_role(dashboard.page, "article", "Verdict")).to_be_hidden()


def test_clean_recording_has_no_warning(open_case):
    dashboard = open_case("clean")
    dashboard.click_button("Explain")
    expect(find_by_role(dashboard.page, "article", "Explanation")).to_contain_text("Harmless, from run 0")
    expect(dashboard.page.get_by_role("alert")).to_have_count(0)
    expect(find_by_role(dashboard.page, "article", "Verdict")).to_have_count(0)
