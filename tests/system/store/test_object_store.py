"""Reads stores from a real S3 server, which runs in this process on loopback."""

import copy
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import obstore
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server

from tests.support.broker import COMMAND, ProcessOutput, wait_until
from tests.unit.store.model import assert_bitwise_equal, write_runs
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import DamagedStore, maintenance, open_store
from tfdbg_broker.store.io import obstore_client
from tfdbg_broker.store.writer.store_setup import create_store

URL = "s3://bucket/team/störe 1"
LARGE = np.random.default_rng(0).random((6, 800, 800), np.float32).round(1)
KEYS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    moto, served, authorizations = create_backend_app("s3"), [], []

    def handle_request(environment, start_response):
        body = b"".join(moto(environment, start_response))
        served.append((environment["PATH_INFO"], len(body)))
        authorizations.append(environment.get("HTTP_AUTHORIZATION", ""))
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, handle_request, threaded=True)
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, directory = f"http://127.0.0.1:{http.port}", tmp_path_factory.mktemp("s3")
    httpx.put(f"{endpoint}/bucket", trust_env=False).raise_for_status()
    bucket = obstore.store.from_url(URL, endpoint=endpoint, client_options={"allow_http": True}, **KEYS)
    for file in filter(os.path.isfile, (path := write_two_recordings(directory / "store")).rglob("*")):
        bucket.put(str(file.relative_to(path)), file.read_bytes())
    yield SimpleNamespace(
        endpoint=endpoint, served=served, authorizations=authorizations, bucket=bucket, directory=directory
    )
    http.shutdown()


def write_two_recordings(path):
    """Write a compacted recording, and one whose loss becomes NaN, to the store at `path`."""
    for name, last in (("1", 5.0), ("2", np.nan)):
        losses = np.float32([0, 1, 2, 3, 4, last])
        runs = [
            {
                "large:0": LARGE[run],
                "loss:0": losses[run],
                "text:0": np.array([b"x" * run], object),
                "c:0": np.ones(3),
            }
            for run in range(6)
        ]
        write_runs(create_store(path), runs, recording=name)
    maintenance.compact_recording(open_store(path), open_store(path).recording("1"))
    return path


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    """Nothing of the machine's own AWS configuration is used, and no request can go anywhere else."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = KEYS | {
        "aws_endpoint_url": server.endpoint,
        "aws_ec2_metadata_disabled": "true",
        "aws_ec2_metadata_service_endpoint": server.endpoint,
        "aws_metadata_endpoint": server.endpoint,
        "aws_config_file": server.directory / "config",
        "aws_shared_credentials_file": server.directory / "credentials",
        "boto_config": server.directory / "boto",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name.upper(), str(value))
    server.served.clear()


@pytest.mark.parametrize("name", ["1", "2"])
def test_remote_recording_equals_local_recording(server, name):
    remote, local = (
        open_store(location).recording(name) for location in (f"{URL}/", server.directory / "store")
    )
    assert (remote.tensors, remote.status, list(remote.runs)) == (local.tensors, "finished", list(local.runs))
    for tensor in local.tensors:
        assert_bitwise_equal(remote[tensor][:], local[tensor][:])
        assert_bitwise_equal(remote[tensor].health["max"], local[tensor].health["max"])


def test_only_required_byte_ranges_are_fetched(server):
    timeline = open_store(URL).recordings[-1]["large:0"]
    assert len(timeline.health["max"]) == 6
    assert not [key for key, _ in server.served if "/watches/" in key]
    assert_bitwise_equal(timeline[2:4, 700], LARGE[2:4, 700])
    values = sorted(
        (key.partition("/watches/")[2], size) for key, size in server.served if "/watches/" in key
    )
    assert values == [("0/c.2.0.0", 3200), ("0/c.3.0.0", 3200)]
    server.served.clear()
    compacted = open_store(URL).recording("1")
    assert_bitwise_equal(compacted["large:0"][4], LARGE[4])
    assert [key.partition("/watches/")[2] for key, _ in server.served if "/watches/" in key] == ["0/4.0.0"]


def test_dask_reads_object_store():
    lazy = copy.deepcopy(open_store(URL).recording()["large:0"].to_dask())  # as a worker gets it
    assert_bitwise_equal(lazy[:, 5, :3].compute(), LARGE[:, 5, :3])


def test_commands_read_object_store():
    def run_cli(*arguments):
        return subprocess.run([COMMAND, *arguments], capture_output=True, text=True)

    assert json.loads(run_cli("explain", URL, "--json").stdout)["findings"][0]["tensor"] == "loss:0"
    assert json.loads(run_cli("diff", URL, "--json").stdout)["first"]["run"] == 5
    result = run_cli("rm", URL, "0")
    assert result.returncode == 2 and "can only be read" in result.stderr
    with subprocess.Popen(
        [COMMAND, "replay", URL, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as replay:
        try:
            (output := ProcessOutput(replay.stdout)).wait_for("token=")
            page = next(word for word in output.text.split() if "token=" in word)
            with httpx.Client(base_url=page.partition("/?")[0], trust_env=False) as client:
                client.get(page)
                assert b"large:0" in client.get("/api/data/tensors").content
        finally:
            replay.terminate()
            output.wait_for_end()


def test_truncated_or_missing_object_is_damage(server):
    key = "recordings/2/watches/0/c.1.0.0"
    original, timeline = server.bucket.get(key).bytes(), open_store(URL).recording()["large:0"]
    try:
        server.bucket.put(key, original[:1000])
        for index in (np.s_[1, 0], np.s_[1, -1]):
            with pytest.raises(DamagedStore, match="truncated"):
                timeline[index]
        server.bucket.delete(key)
        with pytest.raises(DamagedStore, match="is missing"):
            timeline[:]
        assert_bitwise_equal(timeline[2], LARGE[2])
    finally:
        server.bucket.put(key, original)


def test_error_names_url_that_is_not_a_store():
    for url in ("s3://bucket/other", "s3://no-such-bucket/store"):
        with pytest.raises(UserError, match=f"{url} is not a store"):
            open_store(url)


def test_error_names_unreachable_endpoint(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UserError, match=f"cannot read {URL}: .*{endpoint}"):
            open_store(URL, {"retry_config": {"max_retries": 0}})


def test_credentials_come_from_options_or_profile(server, monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name.upper())
    with pytest.raises(UserError, match="no AWS credentials were found"):
        open_store(URL)
    assert len(open_store(URL, storage_options=KEYS).recordings) == 2
    (server.directory / "credentials").write_text("[lab]\n" + "".join(f"{name} = testing\n" for name in KEYS))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert len(open_store(URL).recordings) == 2
    (server.directory / "config").write_text(f"[profile lab]\nendpoint_url = {server.endpoint}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert obstore_client.build_s3_options({})["endpoint"] == server.endpoint


def test_temporary_credentials_are_renewed_before_expiry(server, monkeypatch, tmp_path):
    def issue_credentials(key_id, lifetime):
        expiration = (datetime.now(UTC) + lifetime).isoformat()
        keys = {"AccessKeyId": key_id, "SecretAccessKey": "testing", "SessionToken": "testing"}
        (tmp_path / "role.json").write_text(json.dumps(keys | {"Version": 1, "Expiration": expiration}))

    def is_signed_with(key_id):
        assert len(store.list_ids()) == 2
        return f"Credential={key_id}/" in server.authorizations[-1]

    for name in KEYS:
        monkeypatch.delenv(name.upper())
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'role.json'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    issue_credentials("EXPIRING", timedelta(seconds=50))  # the last minute of a role's 15
    store = open_store(URL)
    assert is_signed_with("EXPIRING")
    issue_credentials("RENEWED", timedelta(minutes=15))
    wait_until(lambda: is_signed_with("RENEWED"), "the renewed credentials", timeout=45)


FORKING_PROGRAM = """
import json, multiprocessing, sys
from datetime import timedelta
from tfdbg_broker.errors import UserError
from tfdbg_broker.store import open_store

url = sys.argv[1]
inherited = open_store(url).recording("2")["large:0"]
inherited[0, 0]

def read_values():
    opened = open_store(url, {"client_options": {"timeout": timedelta(seconds=60)}}).recordings[0]
    errors = []
    for arguments in ([url + "/missing"], [url, {"credential_provider": print}]):
        try:
            open_store(*arguments)
        except UserError as error:
            errors.append(str(error))
    return inherited[:, 7, :3].tolist(), opened["large:0"][4, 1, :3].tolist(), errors

with multiprocessing.get_context("fork").Pool(1) as pool:
    result = pool.apply_async(read_values).get(100)
print(json.dumps([*result, inherited[5, 2, :3].tolist()]))
"""


def test_forked_child_reads_object_store():
    # The output ends only once every process has exited, so this also checks that no proxy is left.
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING_PROGRAM, URL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    inherited, opened, errors, in_parent = json.loads(result.stdout)
    assert inherited == LARGE[:, 7, :3].tolist()
    assert (opened, in_parent) == (LARGE[4, 1, :3].tolist(), LARGE[5, 2, :3].tolist())
    assert "is not a store" in errors[0] and '"spawn"' in errors[1]
