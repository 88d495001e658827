"""A Keras callback has no `with` block, so only the interpreter sees the exception that ends the program."""

import subprocess
import sys

from tfdbg_broker.store import open_store

# One import of Keras serves all cases. Each child exits through the interpreter's normal shutdown.
PROGRAM = """
import os, sys
import keras, numpy as np
from tfdbg_broker.probe.keras import DebugCallback

for case in ("inside fit", "after fit", "caught"):
    if not (pid := os.fork()):
        break
    os.waitpid(pid, 0)
else:
    sys.exit()

def save_checkpoint(*arguments):
    raise OSError("no space for the checkpoint")

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
x = np.ones((2, 1))
if case == "inside fit":
    saver = keras.callbacks.LambdaCallback(on_epoch_end=save_checkpoint)
    model.fit(x, x, verbose=0, callbacks=[DebugCallback(sys.argv[1], label=case), saver])
callback = DebugCallback(sys.argv[1], label=case)
model.fit(x, x, verbose=0, callbacks=[callback])
try:
    save_checkpoint()
except OSError:
    if case == "after fit":
        raise
    del callback
"""


def test_uncaught_exception_fails_keras_callback_recording(broker, tmp_path):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    result = subprocess.run([sys.executable, script, broker.address], capture_output=True, text=True)
    assert result.stderr.count("OSError: no space") == 2, result.stderr
    broker.wait_for_recordings()
    store = open_store(broker.store)
    for label in ("inside fit", "after fit"):
        recording = store.recording(label)
        assert (recording.status, recording.run_count) == ("failed", 1), label
        assert (recording.exception.type, recording.exception.run) == ("OSError", None)
        assert recording.exception.frames[-1].function == "save_checkpoint"
    assert store.recording("caught").status == "finished"
