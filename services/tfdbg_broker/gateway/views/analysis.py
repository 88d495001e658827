"""The views that run `explain` and `diff`."""

import math

from msgspec.structs import asdict

from tfdbg_broker.analysis.diff import diff
from tfdbg_broker.analysis.diff.results import Comparison
from tfdbg_broker.errors import UserError
from tfdbg_broker.gateway.views.context import ViewContext
from tfdbg_broker.gateway.views.schemas import DiffRequest, ExplainResponse, RecordingRequest


def get_explanation(context: ViewContext, request: RecordingRequest) -> ExplainResponse:
    """Explain the non-finite values and exceptions of `request.recording` in `context`."""
    recording = context.open_recording(request)
    explanation = context.explain_recording(recording)

    def is_overwritten(row: int) -> bool:
        entry = recording.entry(row)
        run_rows = recording.get_run_rows(entry.run)
        return entry.watch.id in recording.index.take("watch", run_rows[run_rows > row])

    rows = [finding.row for finding in explanation.findings if finding.row is not None]
    return ExplainResponse(**asdict(explanation), overwritten=list(filter(is_overwritten, rows)))


def _parse_tolerance(name: str, text: str) -> float:
    try:
        tolerance = float(text)
    except ValueError:
        tolerance = math.nan
    if not 0 <= tolerance < math.inf:
        raise UserError(f"{name} must be a number from 0 up, such as 1e-5, not {text[:40]!r}")
    return tolerance


def compare_recordings(context: ViewContext, request: DiffRequest) -> Comparison:
    """Compare `request.recording` with `request.other`, both from the store of `context`.

    A blank tolerance takes the default of `diff`.
    """
    texts = {"rtol": request.rtol, "atol": request.atol}
    tolerances = {name: _parse_tolerance(name, text) for name, text in texts.items() if text.strip()}
    return diff(context.open_recording(request), context.store.recording(request.other), **tolerances)
