"""Exposes the broker state as Prometheus metrics."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.responses import Response

from tfdbg_broker.gateway.control_api import MONITORED_SERVICES
from tfdbg_broker.proto.control import BrokerState


class _StateCollector(NamedTuple):
    state: BrokerState
    viewer_count: int

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families for `state` and `viewer_count`."""
        counters, clients = self.state.counters, self.state.clients
        for name, description, total in (
            ("events", "Events received from clients.", counters.events),
            ("entries", "Observations of tensors received.", counters.entries),
            ("bytes", "Bytes received from clients.", counters.bytes),
            ("skipped", "Malformed events that were skipped.", counters.skipped),
            ("stops", "Client pauses.", counters.stops),
        ):
            yield CounterMetricFamily(f"tfdbg_{name}", description, total)
        for name, description, value in (
            ("backlog_bytes", "Bytes received and not yet stored.", counters.backlog_bytes),
            ("disk_full", "1 while the store accepts no more values.", self.state.disk is not None),
            ("viewers", "Open pages and remote connections.", self.viewer_count),
        ):
            yield GaugeMetricFamily(f"tfdbg_{name}", description, value)
        by_status = GaugeMetricFamily("tfdbg_clients", "Connected clients.", labels=["status"])
        for status in ("running", "paused"):
            by_status.add_metric([status], sum(client.status == status for client in clients))
        yield by_status
        down = GaugeMetricFamily("tfdbg_service_down", "1 while it is unresponsive.", labels=["service"])
        for service in MONITORED_SERVICES:
            down.add_metric([service], service in self.state.down)
        yield down


def build_metrics_response(state: BrokerState, viewer_count: int) -> Response:
    """Build the Prometheus text exposition of `state` and `viewer_count`."""
    return Response(generate_latest(_StateCollector(state, viewer_count)), media_type=CONTENT_TYPE_LATEST)
