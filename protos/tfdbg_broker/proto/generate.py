"""Regenerates the `_pb2` modules: `python -m tfdbg_broker.proto.generate`."""

import re
import subprocess
import sys
from pathlib import Path

SOURCE_ROOT = Path(__file__).parents[2]

# protoc's modules reject any runtime older than itself, and the user's TensorFlow may pin an older one.
# The calls that remain have been stable since protobuf 3.20.
_VERSION_CHECK = re.compile(
    r"^from google.protobuf import runtime_version.*?\n|^_runtime_version\.Validate.*?^\)\n", re.M | re.S
)


def generate_modules(output_root: Path) -> list[Path]:
    """Write a module and a stub for each `.proto` file, and return their paths relative to `output_root`."""
    paths = []
    for proto in sorted(Path(__file__).parent.glob("*.proto")):
        outputs = [f"--python_out={output_root}", f"--pyi_out={output_root}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCE_ROOT}"]
        subprocess.run([*protoc, *outputs, str(proto)], check=True)
        module = proto.relative_to(SOURCE_ROOT).with_name(f"{proto.stem}_pb2.py")
        (output_root / module).write_text(_VERSION_CHECK.sub("", (output_root / module).read_text()))
        paths += [module, module.with_suffix(".pyi")]
    return paths


if __name__ == "__main__":
    generate_modules(SOURCE_ROOT)
