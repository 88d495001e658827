"""Dumps real runtime graphs and a traceback message into a directory. Runs on TensorFlow 1.15 and 2."""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.core.protobuf import debug_pb2
from tensorflow.python import debug as tf_debug
from tensorflow.python.debug.lib import source_remote
from tensorflow.python.profiler import tfprof_logger

tf.disable_eager_execution()
ROOT = sys.argv[1]
os.makedirs(ROOT, exist_ok=True)
X = np.arange(8, dtype=np.float32).reshape(2, 4) / 8


def dump_runs(name, fetches, feeds, optimize=False, debug_ops=("DebugIdentity",), runs=1):
    config = tf.ConfigProto(device_count={"CPU": 2})
    if not optimize:
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.Session(config=config)
    session.run(tf.global_variables_initializer())
    options = tf_debug.WatchOptions(debug_ops=list(debug_ops), tolerate_debug_op_creation_failures=True)
    wrapper = tf_debug.DumpingDebugWrapperSession(session, os.path.join(ROOT, name), lambda *_: options)
    results = [wrapper.run(fetches, feeds) for _ in range(runs)]
    tf.reset_default_graph()
    return results


def dump_dense_model(name, resource, optimizer, second_device="/cpu:0", **options):
    x = tf.placeholder(tf.float32, [None, 4], name="x")
    with tf.device(second_device), tf.variable_scope("dense"):
        kernel = tf.get_variable("kernel", initializer=np.ones((4, 3), np.float32), use_resource=resource)
        bias = tf.get_variable("bias", initializer=np.ones(3, np.float32), use_resource=resource)
    with tf.name_scope("layer"):
        hidden = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias))  # the layer
    loss = tf.reduce_mean(tf.square(hidden), name="loss")
    train_op = optimizer.minimize(loss)
    if name == "reference":
        write_traceback()
    results = dump_runs(name, [loss, train_op], {x: X}, runs=3, **options)
    np.save(os.path.join(ROOT, name + ".npy"), [loss for loss, _ in results])


def write_traceback():
    graph = tf.get_default_graph()
    log = tfprof_logger.merge_default_with_oplog(graph, add_trace=True, add_trainable_var=False)
    message = debug_service_pb2.CallTraceback(call_key="private", graph_traceback=log)
    source = debug_pb2.DebuggedSourceFiles()
    source_remote._load_debugged_source_file(os.path.abspath(__file__), source.source_files.add())
    for name, proto in [("traceback.pb", message), ("source.pb", source)]:
        with open(os.path.join(ROOT, name), "wb") as file:
            file.write(proto.SerializeToString())


def dump_devices():
    x = tf.placeholder(tf.float32, [None, 4], name="x")
    _, right = tf.split(x, 2, axis=1, name="halves")
    before = tf.no_op(name="before")
    with tf.device("/cpu:1"), tf.control_dependencies([before]):
        far = tf.exp(right, name="far")
    dump_runs("devices", tf.negative(far, name="near"), {x: X})


def dump_feeds():
    x = tf.placeholder(tf.float32, [None, 4], name="in_1")
    left, right = tf.split(x, 2, axis=1, name="halves")
    inner = tf.tanh(x, name="block/inner")
    total = tf.add(tf.reduce_sum(left + right), tf.reduce_sum(inner), name="total")
    dump_runs("feeds", total, {x: X, right: X[:, :2], inner: X})


def dump_control_flow(name):
    x = tf.placeholder(tf.float32, [], name="x")
    weight = tf.get_variable("weight", initializer=2.0, use_resource=True)

    def run_iteration(count, value):
        with tf.device("/cpu:1"):
            return count + 1, tf.multiply(value, weight, name="grow")

    _, grown = tf.while_loop(lambda count, _: count < 3, run_iteration, [0, x], name="loop")
    output = tf.cond(grown > 1, lambda: tf.sqrt(grown, name="root"), lambda: -grown, name="choice")
    dump_runs(name, [output, tf.train.GradientDescentOptimizer(0.1).minimize(output)], {x: 1.0})


def dump_nonfinite_values():
    x = tf.placeholder(tf.float32, [None, 4], name="x")
    dump_runs(
        "log_of_zero", tf.reduce_mean(tf.log(tf.abs(x, name="size"), name="log")), {x: X}, optimize=True
    )
    x = tf.placeholder(tf.float32, [None, 4], name="x")
    loss = tf.reduce_mean(tf.sqrt(x - 0.5, name="root"))
    dump_runs("counted", loss, {x: X}, debug_ops=["DebugNanCount"])


def dump_dtypes():
    values = [tf.constant([1, 2], dtype, name=dtype.name) for dtype in (tf.bfloat16, tf.int64, tf.complex64)]
    dump_runs("dtypes", [*values, tf.constant([b"\xff\x00", b""], name="text")], {})


dump_dense_model("reference", False, tf.train.AdamOptimizer())
dump_dense_model("resource", True, tf.train.MomentumOptimizer(0.1, 0.9))
dump_dense_model("optimized", True, tf.train.GradientDescentOptimizer(0.1), optimize=True)
dump_dense_model("split", False, tf.train.GradientDescentOptimizer(0.1), second_device="/cpu:1")
dump_dense_model(
    "summaries", False, tf.train.AdagradOptimizer(0.1), debug_ops=["DebugNumericSummary", "DebugNanCount"]
)
dump_devices()
dump_feeds()
dump_dtypes()
dump_nonfinite_values()
tf.disable_control_flow_v2()
dump_control_flow("flow_v1")
tf.enable_control_flow_v2()
dump_control_flow("flow_v2")
