"""Stored values equal what TensorFlow computed."""

import sys

import numpy as np
import pytest
import zarr

from tfdbg_broker.common import tensors

only_tensorflow2 = pytest.mark.parametrize("python", ["tensorflow2"], indirect=True, scope="session")

EVERY_DTYPE = """
    from tensorflow.python.framework import dtypes
    fed = {}
    for name in sys.argv[2].split():
        dtype = getattr(dtypes, name, None)
        if dtype is not None:
            numbers = [1, 0, 1, 1] if name == "int2" else [1, 0, 2, 3]
            unwrapped = name[1:] if name.startswith("q") else dtype.as_numpy_dtype
            value = np.array(numbers).astype(unwrapped).view(dtype.as_numpy_dtype)
            fed[tf.placeholder(dtype, [4], name)] = value
            print_line("fed", name, value.tobytes().hex())
    consumers = [tf.identity_n([tensor])[0].op for tensor in fed]
    run_session(Wrapper(tf.Session(config=build_config()), ADDRESS), consumers, fed)
"""


def test_every_numeric_dtype_round_trips(up, launch, python):
    broker = up("--record")
    names = sorted(tensors.DTYPES - tensors.TEXT_DTYPES - {"float8_e8m0fnu"})
    output = launch(broker, EVERY_DTYPE, " ".join(names)).finish()
    fed = dict(line.split()[1:] for line in output.splitlines() if line.startswith("fed "))
    assert set(fed) == set(names) if python == sys.executable else len(fed) >= 20
    [recording] = broker.wait_for_recordings()
    for name, bits in fed.items():
        timeline = recording[f"{name}:0"]
        assert (timeline.dtype, timeline[0].tobytes().hex()) == (name, bits)
        assert timeline[0].dtype == tensors.get_numpy_dtype(name)
        assert (timeline.health["zero"][0], timeline.health["positive"][0]) == (1, 3), name


def test_string_empty_and_handle_tensors_round_trip(up, launch):
    broker = up("--record")
    source = r"""
        text = tf.placeholder(tf.string, [None, 2], "text")
        many = tf.fill([3000], b"\xfe" * 3000, name="many")
        empty = tf.zeros([0, 3], name="empty")
        scalar = tf.constant(-0.0, name="scalar")
        unset = tf.Variable([1.0, 2.0], name="unset", use_resource=False)
        handle = tf.Variable(1.0, name="handle", use_resource=True)
        dataset = tf.identity(tf.data.experimental.to_variant(tf.data.Dataset.range(3)), name="dataset")
        fetches = [tf.size(tensor) for tensor in (text, many, empty, scalar)]
        fetches += [tf.is_variable_initialized(unset), handle.initializer, dataset.op]
        words = np.array([[b"", b"\xff\x00"], ["héllo".encode(), b"<script>"]], object)
        fetches += [many.op, empty.op, scalar.op]
        run_session(Wrapper(tf.Session(config=build_config()), ADDRESS), fetches, {text: words})
    """
    launch(broker, source).finish()
    [recording] = broker.wait_for_recordings()
    assert recording["text:0"][0].tolist() == [[b"", b"\xff\x00"], ["héllo".encode(), b"<script>"]]
    assert recording["text:0"].entry(0).health is None
    assert recording["many:0"][0].tolist() == [b"\xfe" * 3000] * 3000
    assert recording["empty:0"][0].shape == (0, 3)
    assert recording["scalar:0"][0].tobytes() == np.float32(-0.0).tobytes()
    unset = recording["unset:0"].entry(0)
    assert (unset.state, unset.shape, unset.health) == ("uninitialized", (2,), None)
    assert (recording["handle:0"].dtype, recording["dataset:0"].dtype) == ("resource", "variant")
    assert recording["handle:0"][0].startswith(b"handle on ")
    assert not recording.notices


def test_changing_shapes_round_trip(up, launch):
    broker = up("--record")
    source = """
        length = tf.placeholder(tf.int32, [], "length")
        numbers = tf.range(length, name="numbers")
        session = Wrapper(tf.Session(config=build_config()), ADDRESS)
        for count in range(1, 41):
            run_session(session, numbers, {length: count})
    """
    launch(broker, source).finish()
    timeline = broker.wait_for_recordings()[0]["numbers:0"]
    assert [value.tolist() for value in timeline] == [list(range(count)) for count in range(1, 41)]
    assert timeline[:, -1].tolist() == list(range(40))


def test_conv_net_is_bit_exact_in_zarr_and_feed_text_is_not_stored(up, launch, tmp_path):
    broker = up("--record", "conv_2/Relu:0|^loss:0")
    source = """
        from tests.support import workloads
        (loss, train), feeds = workloads.WORKLOADS["large"]()
        secret = tf.placeholder(tf.string, [], "secret")
        unwrapped = tf.Session(config=build_config())
        unwrapped.run(tf.global_variables_initializer())
        session = Wrapper(unwrapped, ADDRESS)
        hidden = [{**feeds(step), secret: "pass" + "word"} for step in range(3)]
        results = [run_session(session, ["conv_2/Relu:0", loss, train], fed) for fed in hidden]
        np.savez(sys.argv[2], **{"conv_2/Relu:0": [r[0] for r in results], "loss:0": [r[1] for r in results]})
    """
    program = launch(broker, source, tmp_path / "computed.npz")
    program.finish()
    [recording] = broker.wait_for_recordings()
    broker.stop()

    members = zarr.open_group(broker.store, mode="r").members(max_depth=None)
    arrays = {node.attrs["tensor"]: node for _, node in members if "tensor" in node.attrs}
    for name, computed in np.load(tmp_path / "computed.npz").items():
        assert arrays[name][:].tobytes() == recording[name][:].tobytes() == computed.tobytes()
    assert not [
        path for path in broker.store.rglob("*") if path.is_file() and b"password" in path.read_bytes()
    ]
    assert recording.sources[str(program.path)] == program.path.read_text().splitlines()


@only_tensorflow2
def test_one_gigabyte_tensor_round_trips(up, launch):
    broker = up("--record", "^numbers:0")
    source = """
        count = tf.placeholder(tf.int32, [])
        session = Wrapper(tf.Session(config=build_config()), ADDRESS)
        run_session(session, tf.range(count, name="numbers").op, {count: 2**28})
    """
    launch(broker, source).finish()
    timeline = broker.wait_for_recordings()[0]["numbers:0"]
    assert timeline.shape == (1, 2**28)
    np.testing.assert_array_equal(timeline[0, ::999_983], np.arange(0, 2**28, 999_983))
    assert (timeline.health["positive"][0], timeline.health["mean"][0]) == (2**28 - 1, (2**28 - 1) / 2)
