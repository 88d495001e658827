import io

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.testclient import TestClient

from tests.browser import stores
from tfdbg_broker.common import tensors
from tfdbg_broker.common.settings import Settings
from tfdbg_broker.common.slicing import parse_slice, parse_time
from tfdbg_broker.gateway.app import create_app
from tfdbg_broker.gateway.control_api import ReplayControl
from tfdbg_broker.gateway.views.endpoint import get_handler_types
from tfdbg_broker.gateway.views.routes import VIEW_HANDLERS
from tfdbg_broker.gateway.views.schemas import NodeFlag
from tfdbg_broker.proto.events import Entry, EntryBatch, GraphPart, Node, RunEnded, RunKind, RunStarted
from tfdbg_broker.store import open_store

VIEWS = ["auto", "tiles", "rgb", "grid", "histogram", "health"]
SLICES = ["", "0", "::-1", "..., -1", "None", "1:, None, ::2", "5:2", "-1, -1", "9", "x"]
TIMES = ["-1", "0", ":", "::-2", "-2:", "4:1", "99"]


def decode_array(code, data):
    return np.frombuffer(data, "diB"[code])


class ViewClient:
    def __init__(self, path, events):
        stores.write_events(path, "train.py", events)
        self.recording = open_store(path).recording()
        app = create_app(Settings(store=str(path), token="t"), open_store(path), ReplayControl())
        self._client = TestClient(app, base_url="http://localhost", headers={"Authorization": "Bearer t"})

    def post_view(self, view_name, body=None, **query):
        return self._client.post(f"/api/views/{view_name}", params=query, json=body)

    def read_view(self, view_name, body=None, **query):
        response = self.post_view(view_name, body, **query)
        assert response.status_code == 200, response.text
        return msgspec.msgpack.decode(response.content, ext_hook=decode_array)


@pytest.fixture(scope="module")
def sample_views(tmp_path_factory):
    return ViewClient(tmp_path_factory.mktemp("views") / "store", stores.generate_sample_events())


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 101), st.sampled_from(VIEWS), st.sampled_from(SLICES), st.sampled_from(TIMES))
def test_card_returns_a_drawing_or_a_user_error(sample_views, row, view, index, time):
    response = sample_views.post_view(
        "card", row=row, view=view, slice=index, time=time, width=200, height=200, at="1,1", axes="0,2"
    )
    assert response.status_code == 200 or (response.status_code == 400 and response.json()["error"])


@pytest.mark.parametrize("time", ["-1", "0", ":", "::-2"])
@pytest.mark.parametrize("index", ["0", "::-1, 2", "1, None, ::2, ..., -1"])
def test_drawings_and_downloads_equal_the_numpy_slice(sample_views, time, index):
    expected = np.stack([stores.compute_sample_values(run)["maps"] for run in range(6)])[
        parse_time(time), *parse_slice(index)
    ]
    query = {"row": sample_views.recording["maps:0"].rows[-1], "slice": index, "time": time}
    blocks = sample_views.read_view("card", width=2000, height=2000, **query)["drawing"]["blocks"]
    np.testing.assert_array_equal([blocks["low"], blocks["high"]], [expected.ravel()] * 2)
    np.testing.assert_array_equal(
        np.load(io.BytesIO(sample_views.post_view("npy", **query).content)), expected
    )
    counts = sample_views.read_view("card", view="histogram", **query)["drawing"]["counts"]
    np.testing.assert_array_equal(counts, np.histogram(expected.astype(np.float64), 40)[0])


def test_every_numeric_dtype_is_drawn_at_its_limits(tmp_path):
    names = sorted(tensors.DTYPES - tensors.TEXT_DTYPES)
    values = {name: np.array([1, 1, 1]).astype(tensors.get_numpy_dtype(name)) for name in names}
    values["float64"] = np.array([np.finfo(float).min, 5e-324, np.finfo(float).max])
    entries = [Entry(f"{name}:0", "", 0, name, (3,), tensors.encode(value)) for name, value in values.items()]
    views = ViewClient(tmp_path / "store", stores.build_run_events(0, entries))
    for row, name in enumerate(names):
        assert views.read_view("card", row=row)["drawing"]["blocks"]["high"][-1] == abs(
            values[name].tolist()[-1]
        )
        assert views.read_view("card", row=row, view="histogram")["drawing"]["counts"].sum() == 3
        assert len(views.read_view("card", row=row, view="grid", height=200)["drawing"]["cells"]) == 3
    assert not any(
        "unreadable" in preview["text"]
        for preview in views.read_view("previews", {"rows": list(range(len(names)))})
    )


def test_frame_at_run_end_includes_late_entries_and_excludes_the_next_run(tmp_path):
    late = stores.build_entry("server", 0, 1.0, inferred=True)
    events = [
        *stores.build_run_events(0, [stores.build_entry("worker", 0, 1.0)]),
        RunStarted(1, 0, RunKind()),
    ]
    events += [EntryBatch([stores.build_entry("worker", 1, 2.0), late]), RunEnded(1, 0)]
    snapshot = ViewClient(tmp_path / "store", events).read_view("frame", run=0)["snapshot"]
    assert (snapshot["row"].tolist(), snapshot["count"].tolist()) == ([0, 2], [1, 1])


def test_empty_recording_has_a_frame(tmp_path):
    views = ViewClient(tmp_path / "store", [])
    assert views.read_view("frame", run=3)["run"] == views.read_view("frame")["row"] == -1
    assert views.read_view("graph")["names"] == []


@pytest.mark.parametrize(
    ("name", "query", "body", "reason"),
    [
        ("card", {"row": "1.5"}, None, "$.row"),
        ("card", {"row": 10**9}, None, "has no row"),
        ("frame", {"run": "9" * 30}, None, "$.run"),
        ("frame", {"recording": "../.."}, None, "no recording"),
        ("seek", {}, {"rules": 1}, "$.rules"),
        ("seek", {}, [], "not a JSON object"),
        ("card", {"row": 0, "view": "grid", "time": ":", "at": "a"}, None, "at must be"),
        ("matches", {"pattern": "a" * 5000}, None, "limit"),
    ],
)
def test_invalid_request_reports_the_cause(sample_views, name, query, body, reason):
    response = sample_views.post_view(name, body, **query)
    assert response.status_code == 400
    assert reason in response.json()["error"]


def test_empty_query_parameter_counts_as_omitted(sample_views):
    assert sample_views.read_view("frame", run="", row="")["run"] == sample_views.read_view("frame")["run"]


def test_backward_flag_propagates_to_the_optimizer_but_not_into_the_model(tmp_path):
    nodes = [
        Node("weight", "Variable", role="weight", control_inputs=("train",)),
        Node("loss", "Mul", inputs=("weight:0",)),
        Node("gradient", "Mul", inputs=("loss:0",), forward="loss"),
        Node("penalty", "Square", inputs=("gradient:0",)),
        Node("penalty_gradient", "Mul", inputs=("penalty:0",), forward="penalty"),
        Node("clip", "Clip", inputs=("gradient:0",)),
        Node("scale", "Mul", inputs=("clip:0",)),
        Node("update", "Assign", inputs=("weight:0", "scale:0"), role="update"),
        Node("train", "NoOp", control_inputs=("update",)),
    ]
    graph = ViewClient(tmp_path / "store", [GraphPart("step", nodes)]).read_view("graph")
    flags = dict(zip(graph["names"], graph["flags"].tolist(), strict=True))
    assert {name for name in flags if not flags[name] & NodeFlag.BACKWARD} == {"weight", "loss", "penalty"}


@pytest.mark.parametrize("name", sorted(VIEW_HANDLERS.keys() - {"npy"}))
def test_response_matches_its_declared_type(sample_views, name):
    row = int(sample_views.recording["maps:0"].rows[-1])
    body = {"rows": [row], "scopes": [""], "rules": [], "conditions": ["bad"], "last": False}
    response = sample_views.post_view(name, body, row=row, run=0, name="maps", other="-1")
    assert response.status_code == 200, response.text
    response_type = get_handler_types(VIEW_HANDLERS[name])[1]
    msgspec.msgpack.decode(response.content, type=response_type, ext_hook=decode_array)
