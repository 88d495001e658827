"""Each installation method, followed by the demo outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import dockerfile
import httpx
import msgspec
import pytest

from tests.support.broker import TIMEOUT_SECONDS
from tests.support.clients import ROOT
from tests.support.daemon import Daemon
from tests.support.namespaces import NO_PROXY, Machine, require_namespaces
from tfdbg_broker.remote import connect

pytestmark = pytest.mark.timeout(900)

PIP = os.environ | {"PIP_COMPILE": "0", "PIP_QUIET": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
# Makes TensorFlow importable. The checkout is added by a .pth file, which PYTHONPATH ignores.
WITH_TENSORFLOW = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}


def list_source_files():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def copy_files(names, directory):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    return directory


def find_instructions(kind):
    return [
        instruction
        for instruction in dockerfile.parse_file(str(ROOT / "deploy/Dockerfile"))
        if instruction.cmd.upper() == kind
    ]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Run the Dockerfile's build stage on its context, with a temporary directory as /opt."""
    directory = tmp_path_factory.mktemp("image")
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    included_paths = [rule.removeprefix("!") for rule in rules if rule.startswith("!")]
    source = copy_files(
        [name for name in list_source_files() if any(map(Path(name).is_relative_to, included_paths))],
        directory / "source",
    )
    last_stage = find_instructions("FROM")[-1].start_line
    for instruction in find_instructions("RUN"):
        if instruction.start_line < last_stage:
            command = instruction.value[0].replace("/opt/", f"{directory}/")
            subprocess.run(command, shell=True, cwd=source, env=PIP, check=True)
    (wheel,) = source.glob("dist/*.whl")
    shutil.move(wheel, directory)
    shutil.rmtree(source)
    yield directory
    shutil.rmtree(directory)


def assert_page_loads(url):
    with httpx.Client(base_url=url.partition("?")[0], follow_redirects=True, trust_env=False) as browser:
        pending, seen = re.findall(r'"\./(assets/[^"]+)"', browser.get(url).raise_for_status().text), set()
        while pending:
            seen.add(name := pending.pop())
            text = browser.get(name).raise_for_status().text
            parts = re.findall(r"""["`(](?:\./)?([\w.-]+-[\w-]{8}\.(?:js|css|woff2))["`)]""", text)
            pending += {f"assets/{part}" for part in parts} - seen
        assert {".js", ".css"} <= {Path(name).suffix for name in seen}
        assert any("worker" in name for name in seen), seen
        assert msgspec.msgpack.decode(browser.get("api/views/recordings").raise_for_status().content)


def run_demo_workflow(environment, directory, *options):
    command, python = environment / "bin/tfdbg-broker", environment / "bin/python"
    print_paths = "import tfdbg_broker; print(*tfdbg_broker.__path__)"
    package_paths = subprocess.check_output(
        [python, "-c", print_paths], cwd=directory, env=WITH_TENSORFLOW, text=True
    )
    assert [Path(path).is_relative_to(environment) for path in package_paths.split()] == [True]

    ports = ["--port", "0", "--debugger-port", "0"]
    with Daemon([command, "demo", *ports, *options], cwd=directory, env=WITH_TENSORFLOW) as demo:
        with connect(demo.read_labeled_value("Page:")) as debugger:
            assert debugger.wait(2 * TIMEOUT_SECONDS).condition == "harm"
            assert_page_loads(debugger.url)
        assert demo.stop() == 0

    assert subprocess.run([python, "-c", "import tensorflow"], capture_output=True).returncode == 1
    explained = subprocess.run([command, "explain", "--json"], cwd=directory, capture_output=True)
    assert (explained.returncode, json.loads(explained.stdout)["findings"][0]["harmful"]) == (1, True)
    with Daemon([command, "replay", "--port", "0"], cwd=directory) as replay:
        assert_page_loads(replay.read_labeled_value("Page:"))
        assert replay.stop() == 0


def test_dockerfile_wheel_runs_demo(image, tmp_path):
    with zipfile.ZipFile(next(image.glob("*.whl"))) as wheel:
        names = wheel.namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"tfdbg_broker"}
    assert "tfdbg_broker/__init__.py" not in names
    assert "tfdbg_broker/py.typed" in names
    assert not [name for name in names if re.search(r"node_modules|__pycache__|\.tsx?$", name)]
    run_demo_workflow(image / "tfdbg-broker", tmp_path)


def test_image_command_passes_health_check(image, tmp_path):
    require_namespaces()
    arguments = [*find_instructions("ENTRYPOINT")[-1].value, *find_instructions("CMD")[-1].value]
    arguments = [word.replace("/data", str(tmp_path)) for word in arguments]
    environment = NO_PROXY | {"PATH": f"{image}/tfdbg-broker/bin:{os.environ['PATH']}"}
    with Machine() as container, Daemon([*container.prefix, *arguments], env=environment) as broker:
        broker.read_labeled_value("Page:")
        _, *check = find_instructions("HEALTHCHECK")[-1].value
        subprocess.run([*container.prefix, *check], env=environment, check=True)
        assert broker.stop() == 0


def test_pip_install_from_git_url_runs_demo(image, tmp_path):
    repository = copy_files(list_source_files(), tmp_path / "repository")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        subprocess.run(["git", *arguments], cwd=repository, check=True, capture_output=True)
    pip = image / "tfdbg-broker/bin/pip"
    subprocess.run([pip, "uninstall", "--yes", "tfdbg-broker"], env=PIP, check=True)
    subprocess.run([pip, "install", f"git+{repository.as_uri()}"], cwd=tmp_path, env=PIP, check=True)
    shutil.rmtree(repository)
    run_demo_workflow(image / "tfdbg-broker", tmp_path, "--session")


def test_build_without_node_reports_missing_npm(tmp_path):
    source = copy_files(
        [name for name in list_source_files() if not name.startswith("tests/")], tmp_path / "source"
    )
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    built = subprocess.run(command, cwd=source, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert built.returncode != 0
    assert ("`npm` is not on PATH" in built.stderr, "Traceback" in built.stderr) == (True, False)
