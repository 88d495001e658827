"""The store, broker state and caches that the view handlers share."""

from collections.abc import Callable

from tfdbg_broker.analysis.explain import explain
from tfdbg_broker.analysis.explain.results import Explanation
from tfdbg_broker.analysis.scope_statistics import Statistic
from tfdbg_broker.gateway.views.result_cache import ResultCache
from tfdbg_broker.gateway.views.run_strip import RunStripCache
from tfdbg_broker.gateway.views.schemas import RecordingRequest
from tfdbg_broker.proto.control import BrokerState
from tfdbg_broker.proto.events import Health
from tfdbg_broker.store import Recording, Store


class ViewContext:
    """The first argument of every view handler. Worker threads use it concurrently."""

    def __init__(self, store: Store, get_state: Callable[[], BrokerState]) -> None:
        self.store = store
        self.get_state = get_state
        self.run_strips = RunStripCache()
        self.scope_statistics: ResultCache[dict[str, dict[Statistic, Health]]] = ResultCache()
        self._explanations: ResultCache[Explanation] = ResultCache()

    def open_recording(self, request: RecordingRequest) -> Recording:
        """Return the latest snapshot of the recording that `request` names."""
        return self.store.recording(request.recording)

    def explain_recording(self, recording: Recording) -> Explanation:
        """Return `explain(recording)`, cached for the recording's current version."""
        key = recording.id, recording.version
        return self._explanations.get_or_compute(key, lambda: explain(recording))
