"""How the default policy and `--break-on harm` treat a stock client."""

import math

from tests.support import wire
from tests.support.broker import Broker
from tfdbg_broker.ingest.stock_protocol.origin_values import OriginValueSelector
from tfdbg_broker.proto.events import Entry, Health


def test_a_client_past_its_first_run_is_not_paused_and_harm_keeps_only_the_origins_value(tmp_path):
    with Broker(tmp_path) as broker:
        with wire.EventStream(broker.address) as stream:
            stream.send_and_read_reply(wire.build_graph_event("x", "y"))
            stream.send_and_read_reply(wire.build_run_event(step=21))  # a pause would withhold this reply
            stream.finish()
        broker.connect().break_on("harm")
        with wire.EventStream(broker.address) as stream:
            stream.send_and_read_reply(wire.build_run_event(step=22))
            stream.send(wire.build_floats_event("y", 1), wire.build_floats_event("x", math.inf, 2))
            stream.finish()
    (recording,) = broker.wait_for_recordings()
    assert recording["x:0"][0].tolist() == [math.inf, 2]
    assert (recording["y:0"].health["mean"].tolist(), recording["y:0"].kept.tolist()) == ([1], [False])


def test_an_origin_is_selected_once_and_its_consumers_are_not():
    selector = OriginValueSelector()

    def should_keep(run, tensor, inputs, nan=0, inf=0):
        health = Health(nan, inf, 0, 0, 1, 0, 1.0, 1.0, 1.0, 0.0)
        return selector.should_keep_value(Entry(tensor, "", run, "float32", (2,), None, health), inputs)

    for run, expected in ((0, [False, True, False, True, False]), (1, [False] * 5)):
        assert expected == [
            should_keep(run, "x:0", ()),
            should_keep(run, "log:0", ("x:0",), inf=1),
            should_keep(run, "neg:0", ("log:0",), inf=1),
            should_keep(run, "mul:0", ("neg:0",), nan=1),
            should_keep(run, "sum:0", ("mul:0",), nan=1),
        ]
