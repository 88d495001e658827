"""A worker, a parameter server and the script that drives them. test_cluster.py runs this in a namespace."""

import sys
from pathlib import Path

from tests.support.broker import Broker
from tests.support.clients import ForkServer

TASK = """
    cluster = {"worker": ["localhost:7001"], "ps": ["localhost:7002"]}
    server = tf.train.Server(cluster, job_name=sys.argv[2], config=build_config())
    print_line("serving")
    server.join()
"""
DRIVER = """
    with tf.device("/job:ps"):
        weight = tf.Variable(1.0, name="weight", use_resource=True)
        stored = tf.multiply(weight, 10.0, name="stored")
    with tf.device("/job:worker"):
        x = tf.placeholder(tf.float32, [], "x")
        total = tf.add(stored, x, name="total")
    with tf.control_dependencies([total]):
        grow = weight.assign_add(1.0, read_value=False)
    plain = tf.Session("grpc://localhost:7001", config=build_config())
    plain.run(weight.initializer)
    session = Wrapper(plain, ADDRESS)
    for step in range(4):
        assert run_session(session, [total, grow], {x: step})[0] == 10 * (step + 1) + step
"""


def main(directory, python):
    with Broker(directory) as broker, ForkServer(python) as server:

        def start_task(name, source, *arguments):
            return server.start(directory, source, broker.address, *arguments, name=f"{name}.py")

        with start_task("worker", TASK, "worker") as worker, start_task("ps", TASK, "ps") as ps:
            worker.wait_for_output("serving")
            ps.wait_for_output("serving")
            debugger = broker.connect()
            for script in range(2):
                with start_task("train", DRIVER) as driver:
                    stop = debugger.wait(60)
                    assert (stop.reason, stop.run) == ("start", 0)
                    debugger.watch("^(total|x):0")
                    debugger.break_at("^stored:0")
                    for run in range(4):
                        stop.resume()
                        stop = debugger.wait(60)
                        assert (stop.tensor, stop.run, stop.value) == ("stored:0", run, 10 * (run + 1))
                    stop.resume()
                    driver.finish()
                assert len(broker.wait_for_recordings(script + 1)) == script + 1


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
