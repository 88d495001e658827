"""Captures each op's outputs and passes them to the recorder, in batches unless the program may pause."""

from collections.abc import Sequence

from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.probe.core import GraphOp, OutputSlot, Recorder, get_keep_levels, may_pause
from tfdbg_broker.probe.torch.capture.origin_capture import OriginCapture
from tfdbg_broker.probe.torch.capture.snapshots import capture_packed_snapshot, create_snapshot
from tfdbg_broker.probe.torch.tensors.snapshot import TensorSnapshot
from tfdbg_broker.probe.torch.tensors.storage_state import TensorVersion
from tfdbg_broker.proto.control import Keep

_MAX_PENDING_SNAPSHOTS = 2_000


class TensorSampler:
    """Buffers the snapshots of the current run until they are flushed to the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._plan = recorder.plan
        self._may_pause = may_pause(self._plan)
        self._origin_capture: OriginCapture | None = None  # None until the run has a large tensor
        self._slots: list[OutputSlot] = []
        self._snapshots: list[TensorSnapshot] = []
        # The timer thread sends a prefix of both lists, which the program's thread extends without the lock.
        self._ready_count = 0
        self._sent_count = 0
        self._last_batch: tuple[CapturePlan | None, list[OutputSlot], list[Keep]] = (None, [], [])

    def observe_op(
        self, op: GraphOp, inputs: Sequence[TensorVersion], outputs: Sequence[TensorVersion]
    ) -> None:
        """Capture the `outputs` that `op` has just computed from `inputs`. The program may pause."""
        plan = self._recorder.plan
        if plan is not self._plan or len(self._slots) > _MAX_PENDING_SNAPSHOTS:
            with self._recorder.exclude_flushes():
                self.flush()
                self._plan, self._may_pause = plan, may_pause(plan)
        if plan.is_idle:
            return
        all_small = True
        for index, slot in enumerate(op.slots):
            if slot:
                output = outputs[index]
                snapshot = capture_packed_snapshot(output)
                if snapshot is None:
                    if not all_small and self._snapshots[-1].is_recorded:
                        self.flush()  # so that an op with several large outputs holds one copy at a time
                    snapshot = self._capture_output(slot, output, inputs)
                    all_small &= snapshot.is_small
                output.snapshot = snapshot
                self._slots.append(slot)
                self._snapshots.append(snapshot)
        if self._origin_capture:
            self._origin_capture.capture_if_origin(inputs, outputs)
        if self._may_pause or not all_small:
            self.flush()
        else:
            self._ready_count = len(self._snapshots)

    def report_unreadable(self, name: str) -> None:
        """Record a coverage gap for the tensor or node called `name`."""
        self._recorder.add_notice(
            "tensor-not-observed",
            f"The probe cannot read some tensors, which were not observed. The first is {name}.",
        )

    def copy_before_overwrite(self, version: TensorVersion) -> None:
        """Copy `version` before an in-place op overwrites it, in case that op creates a non-finite value."""
        if self._origin_capture and version.snapshot is not None:
            self._origin_capture.copy_before_overwrite(version.snapshot)

    def flush(self) -> None:
        """Pass all buffered snapshots to the recorder. The program may pause."""
        with self._recorder.exclude_flushes():
            slots, snapshots = self._slots[self._sent_count :], self._snapshots[self._sent_count :]
            self._slots, self._snapshots, self._ready_count, self._sent_count = [], [], 0, 0
            if self._may_pause:
                for slot, snapshot in zip(slots, snapshots, strict=True):
                    self._recorder.observe(slot, snapshot)
            elif slots:
                self._send_snapshots(slots, snapshots)

    def flush_ready(self) -> None:
        """Pass the snapshots of completed ops to the recorder. It is thread-safe, and never pauses."""
        with self._recorder.exclude_flushes():
            start, stop = self._sent_count, self._ready_count
            if start < stop and not self._recorder.periodic_flush_suspended:
                self._sent_count = stop
                self._send_snapshots(self._slots[start:stop], self._snapshots[start:stop])

    def end_run(self) -> None:
        """Flush the remaining snapshots, and reset the per-run limit on origin copies."""
        self._origin_capture = None
        self.flush()

    def _send_snapshots(self, slots: list[OutputSlot], snapshots: list[TensorSnapshot]) -> None:
        plan = self._plan
        if self._last_batch[:2] != (plan, slots):
            self._last_batch = (plan, slots, get_keep_levels(plan, slots))
        self._recorder.observe_many(slots, snapshots, self._last_batch[2])

    def _capture_output(
        self, slot: OutputSlot, output: TensorVersion, inputs: Sequence[TensorVersion]
    ) -> TensorSnapshot:
        """Capture the value or health that the plan needs of `output` at `slot`, which cannot be packed.

        If it only rearranges the first of the op's `inputs`, it inherits that input's health.
        """
        snapshot = create_snapshot(output)
        if inputs and inputs[0].snapshot is not None and _is_rearranged_view(output, inputs[0]):
            snapshot.inherit_health(inputs[0].snapshot)
        [keep] = get_keep_levels(self._plan, (slot,))
        snapshot.watched = keep != "nothing"
        if snapshot.is_small or keep == "values":
            snapshot.capture_value()
            snapshot.is_recorded = keep == "values" and snapshot.has_copy
        if snapshot.watched and not snapshot.has_copy:
            snapshot.capture_health()
            if not snapshot.has_health:
                self.report_unreadable(slot.tensor)
        if not snapshot.is_small and self._origin_capture is None:
            self._origin_capture = OriginCapture()
        return snapshot


def _is_rearranged_view(view: TensorVersion, source: TensorVersion) -> bool:
    """Return whether `view` has the same elements as `source`, and therefore the same health."""
    return (
        # Between two source lines, code that PyTorch does not dispatch may have written to the storage.
        view.call_stack is source.call_stack
        and view.storage is source.storage
        and view.version == source.version
        and view.layout.has_same_elements(source.layout)
    )
