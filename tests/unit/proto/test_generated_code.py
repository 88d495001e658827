from tfdbg_broker.proto.generate import SOURCE_ROOT, generate_modules


def test_generated_protobuf_code_is_current(tmp_path):
    generated = generate_modules(tmp_path)
    committed = {
        path.relative_to(SOURCE_ROOT) for path in SOURCE_ROOT.rglob("*_pb2.py*") if path.suffix != ".pyc"
    }
    assert committed == set(generated)
    for path in generated:
        advice = f"{path} is outdated: run `python -m tfdbg_broker.proto.generate`"
        assert (tmp_path / path).read_text() == (SOURCE_ROOT / path).read_text(), advice
