import contextlib
import os
import secrets
import subprocess
import sys
import time

import pytest

from tests.support.broker import TIMEOUT_SECONDS, wait_until
from tests.support.namespaces import require_namespaces
from tests.support.verification import MARK, TrainingClient, find_recordings, verify_store
from tests.system.deploy.deployment import Deployment
from tfdbg_broker.store import open_store

PROBE_TOKEN = secrets.token_hex(16)
# `make faults` disconnects for so long that every connection times out and is reopened.
CUT_SECONDS = float(os.environ.get("CUT_SECONDS", 0))


def make_certificate(directory, name):
    certificate, key = directory / f"{name}.pem", directory / f"{name}.key"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=ingest"
    )
    options = ["-addext", "subjectAltName=DNS:ingest", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    return str(certificate), str(key)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("deployment")


@pytest.fixture(scope="module")
def deployment(directory):
    require_namespaces()
    certificate, key = make_certificate(directory, "trusted")
    tls = {"DEBUGGER_PORT": "6064", "TLS_PORT": "6065", "TLS_CERTIFICATE": certificate, "TLS_KEY": key}
    variables = {"TFDBG_BROKER_RECORD": "^kept/", "TFDBG_BROKER_PROBE_TOKEN": PROBE_TOKEN}
    with contextlib.ExitStack() as stack:
        extra = {"ingest": {f"TFDBG_BROKER_{name}": value for name, value in tls.items()}}
        deployment = Deployment(stack, directory, variables, extra)
        yield deployment
        order = ("gateway", "ingest", "history", "control")
        assert [deployment.daemons[name].stop() for name in order] == [0, 0, 0, 0]


def test_services_pass_health_checks_and_log_no_secrets(deployment):
    for name, daemon in deployment.daemons.items():
        wait_until(lambda: deployment.is_healthy(name), f"{name} to be healthy")  # noqa: B023
        assert deployment.token not in daemon.output.text
    assert "cannot authenticate" in deployment.daemons["ingest"].output.text


@pytest.mark.timeout(300 + 10 * CUT_SECONDS)
def test_network_partitions_and_restart_lose_no_data(deployment, directory):
    launcher, store = (*deployment.trainer, sys.executable), open_store(deployment.store)
    secure = {
        "TFDBG_BROKER_PROBE_TOKEN": PROBE_TOKEN,
        "TFDBG_BROKER_PROBE_CA": str(directory / "trusted.pem"),
    }
    with (
        TrainingClient("stock", "ingest:6064", directory, launcher, {"no_proxy": "ingest"}) as stock,
        TrainingClient(
            "torch", "ingest:6065", directory, launcher, {"no_proxy": "ingest", **secure}
        ) as probe,
    ):

        def wait_until_stored():
            for client in (stock, probe):
                client.wait_until_stored(store)

        wait_until_stored()
        for name in ("history", "ingest", "trainer"):
            with deployment.network.disconnect(name):
                time.sleep(CUT_SECONDS or 1)
                if name != "trainer":
                    _wait_for_state(deployment, f"'{name}' in debugger.state.down")
            wait_until_stored()
        deployment.daemons["history"].process.kill()
        deployment.daemons["history"] = deployment.start("history")
        wait_until_stored()

        steps, _ = deployment.evaluate(f"""
            from tfdbg_broker.remote import connect
            with connect(URL) as debugger:
                debugger.break_at({MARK!r})
                running = [client.recording for client in debugger.clients if client.status != "gone"]
                stops = [debugger.wait({TIMEOUT_SECONDS}, recording=recording) for recording in running]
                print(sorted(int(stop.value) for stop in stops))
                debugger.clear({MARK!r})
                debugger.watch({MARK!r})
                for stop in stops:
                    stop.resume()
        """)
        assert len(steps) == 2
        wait_until_stored()
        for client in (stock, probe):
            client.finish()
            wait_until(lambda: client.get_stored_step(store) == len(client.steps) - 1, "the end")  # noqa: B023
            assert client.failures == []
            (recording,) = find_recordings(store, client.kind)
            # A long cut can fill a probe's buffer. It then drops runs, and the recording must count them.
            dropped = sum(notice.count for notice in recording.notices if notice.code == "runs-missed")
            assert CUT_SECONDS or not dropped
            compared, incomplete_steps = verify_store(store, client, before=0)
            assert compared > 0
            assert len(incomplete_steps) == dropped
            assert (
                sum(bool(run.complete and run.kind.graphs) for run in recording.runs)
                == len(client.steps) - dropped
            )
    assert "unknown-process" in {notice.code for notice in find_recordings(store, "stock")[0].notices}


def _wait_for_state(deployment, condition):
    source = f"""
        import time
        from tfdbg_broker.remote import connect
        with connect(URL) as debugger:
            while not ({condition}):
                time.sleep(0.05)
        print(1)
    """
    deployment.evaluate(source)


def test_probe_requires_token_and_trusted_certificate(deployment, directory):
    trusted, untrusted = str(directory / "trusted.pem"), make_certificate(directory, "untrusted")[0]
    attempts = [
        (PROBE_TOKEN, trusted),
        ("wrong", trusted),
        ("", trusted),
        (PROBE_TOKEN, untrusted),
        (PROBE_TOKEN, False),
    ]
    connected, stderr = deployment.evaluate(f"""
        from concurrent.futures import ThreadPoolExecutor
        from tfdbg_broker.probe.core import Recorder, Endpoint

        def is_accepted(token, tls):
            recorder = Recorder(Endpoint.parse("ingest:6065", token, tls), "keras")
            recorder.begin_run()
            active = recorder.active
            recorder.close()
            return active

        print(json.dumps(list(ThreadPoolExecutor(5).map(lambda pair: is_accepted(*pair), {attempts!r}))))
    """)
    assert connected == [True, False, False, False, False]
    assert (stderr.count("token is missing or wrong"), stderr.count("TLS to ingest:6065 failed")) == (2, 1), (
        stderr
    )
    assert "`tls=`" in stderr
    assert (
        len(wait_until(lambda: find_recordings(open_store(deployment.store), "keras"), "its recording")) == 1
    )


def test_service_with_wrong_bus_key_is_rejected(deployment):
    rejected_gateway = deployment.start(
        "gateway", TFDBG_BROKER_BUS_KEY=secrets.token_hex(32), TFDBG_BROKER_PORT="6007"
    )
    rejected_gateway.output.wait_for("gateway is ready")
    states, _ = deployment.evaluate("""
        from tfdbg_broker.remote import connect
        states = [connect(url).state for url in (URL, URL.replace(":6006", ":6007"))]
        print(json.dumps([["control" in state.down, len(state.addresses)] for state in states]))
    """)
    assert states == [[False, 2], [True, 0]]
    assert rejected_gateway.stop() == 0
