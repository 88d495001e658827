import sys

import pytest

from tests.support.broker import TIMEOUT_SECONDS, Broker
from tests.support.clients import ForkServer

# In run r, x is [4 - r, 1]: its log is -inf in run 4, and NaN after that.
COUNTDOWN = """
x = tf.placeholder(tf.float32, [2], name="x")
with tf.name_scope("dense"):
    doubled = tf.add(x, x, name="double")
    tf.tile(doubled, [50000], name="wide")
tf.as_string(x, precision=0, name="text")
loss = tf.reduce_sum(tf.log(doubled, name="log"), name="loss")
session = Wrapper(tf.Session(config=build_config()), ADDRESS)
for step in range(int(sys.argv[2])):
    run_session(session, [loss, "dense/wide:0", "text:0"], {x: [4 - step, 1]})
"""


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker


@pytest.fixture
def paused(broker, countdown):
    """Yield a debugger, and the first stop of a client that has a million runs."""
    with countdown(broker, 10**6):
        debugger = broker.connect()
        yield debugger, debugger.wait(TIMEOUT_SECONDS)


@pytest.fixture(scope="session")
def tensorflow():
    with ForkServer(sys.executable) as server:
        yield server


@pytest.fixture
def countdown(tmp_path, tensorflow):
    return lambda broker, run_count: tensorflow.start(tmp_path, COUNTDOWN, broker.address, run_count)
