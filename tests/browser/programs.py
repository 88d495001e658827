"""Training programs for the page to control. Each takes the broker's address and runs until it is killed."""

# The program cycles through these feeds, so that each condition matches in a known run.
FEEDS = {
    "small": [1, 2, 3, 4],
    "high": [1, 2, 3, 400],
    "low": [-400, -3, -2, -1],
    "constant": [50, 50, 50, 50],
    "inf": [1, 2, 3, "inf"],
    "nan": [1, 2, 3, "nan"],
}

STOCK_PROGRAM = f"""
import itertools, os, time

def block_while_held(value):
    while os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
        print_line("held")
        time.sleep(0.05)
    return value

tf.disable_control_flow_v2()
x = tf.placeholder(tf.float32, [4], name="x")
count = tf.placeholder(tf.int32, [], name="count")
with tf.name_scope("layer"):
    negated = tf.negative(x, name="negated")
    restored = tf.negative(negated, name="restored")
loss = tf.reduce_sum(restored, name="loss")
later = tf.add(tf.py_func(block_while_held, [count], tf.int32), 1, name="later")
looped = tf.while_loop(lambda i: i < 2, lambda i: i + 1, [0], name="loop")
sess = tf.Session(config=build_config())
sess = Wrapper(sess, ADDRESS)
for run_index, feed in enumerate(itertools.cycle({list(FEEDS.values())})):
    run_session(sess, [loss, later, looped], {{x: np.array(feed, np.float32), count: run_index}})
    print_line("ran", run_index)
    time.sleep(0.02)
"""

TORCH_PROGRAM = """
import sys, time
import torch
from torch import nn
from tfdbg_broker.probe.torch import attach

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        with probe.scope("<script>alert(1)"):
            gate = torch.sigmoid(self.linear(x))
            probe.report(openness=gate.mean())
        return x * gate

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x))

torch.manual_seed(0)
model = Model()
with attach(sys.argv[1], model=model) as probe:
    while True:
        with probe.run():
            loss = model(torch.randn(4, 8)).square().mean()
            loss.backward()
            probe.report(loss=loss)
        time.sleep(0.02)
"""
