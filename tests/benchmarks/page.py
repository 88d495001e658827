"""The page in real Chromium, timed inside the browser from the user's action to the next painted frame.

`python -m tests.benchmarks.page [graphs] [cards] [live] [demo]`
"""

import re
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.benchmarks._measure import ResultTable
from tests.browser import stores
from tests.browser.chromium import VIEWPORT, launch_chromium, serve_replay
from tests.browser.dashboard import Dashboard, find_by_role
from tests.support.broker import TIMEOUT_SECONDS, Broker
from tests.support.clients import ForkServer
from tfdbg_broker.proto.events import Entry, GraphPart, Health

_REPEATS = 3
_OPS = ("MatMul", "BiasAdd", "Relu", "Mul", "AddV2")

# Animation frames run just before a paint, so a message posted in one arrives just after it.
_PAINT_SCRIPT = """
window.waitForPaint = async (done) => {
  for (const start = performance.now(); !done(); await new Promise(requestAnimationFrame))
    if (performance.now() - start > 60000) throw new Error(`timed out waiting for ${done}`);
  await new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = resolve;
    port2.postMessage(0);
  });
  return performance.now();
};
window.findElement = (selector) => document.querySelector(selector);
window.firstView = waitForPaint(() => findElement(".box") && findElement("[role=treeitem]"))
  .catch(() => null);
"""

_TRAINING_PROGRAM = """
import time
from tests.support import workloads
fetches, feeds = workloads.WORKLOADS["small"]()
sess = tf.Session(config=build_config())
sess.run(tf.global_variables_initializer())
sess = Wrapper(sess, ADDRESS)
while True:
    started = time.perf_counter()
    for number in range(100):
        run_session(sess, fetches, feeds(number))
    print_line("seconds", (time.perf_counter() - started) / 100)
    input()
"""

_WIDE_GRAPH_PROGRAM = """
value = x = tf.placeholder(tf.float32, [4], "x")
for block in range(500):
    with tf.name_scope("block_%d" % block):
        for _ in range(20):
            value = tf.sin(value)
sess = Wrapper(tf.Session(config=build_config()), ADDRESS)
while True:
    run_session(sess, value, {x: np.ones(4)})
"""


@contextmanager
def _open_tab(browser, url, **view):
    with browser.new_context(viewport=VIEWPORT) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        context.add_init_script(_PAINT_SCRIPT)
        yield Dashboard(context.new_page()).open_view(url, **view)


def _time_click(target, done):
    """Return the seconds from a click on `target` until the JavaScript `done` is true and painted."""
    return target.evaluate(
        f"""async (target) => {{
          const [start, before] = [performance.now(), findElement("tr[aria-current=true]")?.ariaLabel];
          target.click();
          return (await waitForPaint(() => {done}) - start) / 1000;
        }}"""
    )


def _build_chain(names):
    """Return the events of one run with health, in which each of `names` reads two earlier nodes."""
    nodes = [
        stores.build_node(
            name,
            _OPS[index % len(_OPS)],
            *names[max(index - 1, 0) : index],
            *names[max(index - 7, 0) : max(index - 6, 0)],
        )
        for index, name in enumerate(names)
    ]
    health = Health(0, 0, 200, 12, 300, 0, -2.0, 3.0, 0.1, 1.0)
    entries = [Entry(f"{name}:0", stores.CPU, 0, "float32", (16, 32), None, health) for name in names]
    return [GraphPart("graph", nodes), *stores.build_run_events(0, entries)]


def benchmark_graphs(table, browser, directory):
    for description, names in [
        ("10,000 nodes", [f"block_{index // 20}/op_{index % 20}" for index in range(10_000)]),
        (
            "100,000 nodes",
            [f"stage_{index // 10_000}/block_{index // 20}/op_{index % 20}" for index in range(100_000)],
        ),
        ("a flat chain of 20,000 ops", [f"{_OPS[index % 5]}_{index}" for index in range(20_000)]),
    ]:
        store, times = directory / str(len(names)), []
        stores.write_events(store, "train.py", _build_chain(names))
        for _ in range(_REPEATS):
            with serve_replay(store) as url, _open_tab(browser, url) as ui:
                times.append(ui.page.evaluate("firstView") / 1000)
        table.add_time(
            f"First view of {description}, with health, from a new server", statistics.median(times)
        )


def _generate_card_events():
    random = np.random.default_rng(0)
    large = {"matrix": (5000, 5000), "images": (24, 128, 128, 64), "vector": (25_000_000,)}
    yield GraphPart("graph", [stores.build_node(name) for name in (*large, "loss", "bias")])
    for run, bias in enumerate(random.standard_normal((100_000, 16), np.float32)):
        entries = [stores.build_entry("loss", run, bias[0]), stores.build_entry("bias", run, bias)]
        for name, shape in large.items() if run == 0 else ():
            value = random.standard_normal(shape, np.float32)
            value.flat[1_234_567] = np.nan
            entries.append(stores.build_entry(name, run, value))
        yield from stores.build_run_events(run, entries)


def benchmark_cards(table, browser, directory):
    stores.write_events(directory / "store", "train.py", _generate_card_events())
    with serve_replay(directory / "store") as url:
        for description, card in [
            ("a 100 MB matrix", {"tensor": "matrix:0"}),
            ("100 MB of images", {"tensor": "images:0"}),
            ("a 100 MB vector", {"tensor": "vector:0"}),
            ("the histogram of 100 MB", {"tensor": "matrix:0", "view": "histogram"}),
            ("100,000 runs of a scalar", {"tensor": "loss:0", "time": ":"}),
            ("100,000 runs of a vector", {"tensor": "bias:0", "time": ":"}),
            ("100,000 runs of health", {"tensor": "bias:0", "view": "health"}),
        ]:
            times = []
            with _open_tab(browser, url) as ui:
                ui.page.evaluate("firstView")
                find_by_role(ui.page, "button", "Explain").wait_for()
                for _ in range(_REPEATS):
                    times.append(ui.page.evaluate(_OPEN_CARD, card))
                    ui.click_button("Pin this card")
                    expect(ui.page).not_to_have_url(re.compile("cards="))
            table.add_time(f"A card on {description}", statistics.median(times))


_OPEN_CARD = """async (card) => {
  const start = performance.now();
  location.hash += `&${new URLSearchParams({ cards: new URLSearchParams(card) })}`;
  return (await waitForPaint(() => findElement(".tensor-plot [role=img]")) - start) / 1000;
}"""

_STEP_PAINTED = """findElement("tr[aria-current=true]")?.ariaLabel !== before && findElement(".box.current")
  && findElement(".card.current .tensor-plot[aria-busy=false]")"""


def _time_step(ui):
    step = find_by_role(ui.page, "button", "Step")
    return statistics.median([_time_click(step, _STEP_PAINTED) for _ in range(30)][5:])


def benchmark_live(table, browser, directory):
    with ForkServer(sys.executable) as clients:
        with (
            Broker(directory / "wide") as broker,
            clients.start(directory, _WIDE_GRAPH_PROGRAM, broker.address),
            _open_tab(browser, broker.url) as ui,
        ):
            ui.find_text("Connected, nothing watched").wait_for()
            times = []
            for text in ["Watching 10,001", "nothing watched"] * _REPEATS + ["Watching 10,001"]:
                shown = f"findElement('[aria-label=Tensors] .empty').innerText.includes('{text}')"
                times.append(_time_click(ui.find_breakpoint("CPU:0"), shown))
            table.add_time("Selecting 10,000 nodes, until the broker confirms", statistics.median(times[::2]))
            table.add_time("Step to repaint with the card drawn, 10,000 nodes", _time_step(ui))

        with (
            Broker(directory / "small", "--record") as broker,
            clients.start(directory, _TRAINING_PROGRAM, broker.address) as program,
        ):

            def time_run():
                count = program.output.count("seconds")
                program.send_line()
                program.wait_for_output("seconds", count + 1)
                return float(program.output.rpartition("seconds")[2].split()[0])

            program.wait_for_output("seconds")
            times_without_page, times_with_page = [], []
            for _ in range(_REPEATS):
                times_without_page.append(time_run())
                with _open_tab(browser, broker.url, cards=[{"tensor": "loss:0", "time": ":"}]) as ui:
                    find_by_role(ui.find_card("loss:0"), "img", "Line chart").wait_for()
                    times_with_page.append(time_run())
            description = "A run of small, recorded, with a page open"
            table.add_comparison(
                description,
                statistics.median(times_with_page),
                "no page",
                statistics.median(times_without_page),
            )

            with _open_tab(browser, broker.url) as ui:
                ui.click_button("Pause")
                program.send_line()
                expect(ui.status).to_contain_text("Paused", timeout=TIMEOUT_SECONDS * 1000)
                table.add_time("Step to repaint with the card drawn, small", _time_step(ui))


def benchmark_demo(table, browser, directory):
    with Broker(directory, command="demo") as broker, _open_tab(browser, broker.url) as ui:
        ui.status.wait_for()
        broker.connect().wait(timeout=TIMEOUT_SECONDS)
        seconds = ui.page.evaluate(
            """async () => {
              const start = performance.now();
              await waitForPaint(() => findElement("[aria-label=Explain]"));
              findElement("[aria-label=Explain]").click();
              const end = await waitForPaint(
                () => findElement(".code [aria-current=true]") && findElement(".box.highlighted"),
              );
              return (end - start) / 1000;
            }"""
        )
        table.add_time(
            "The demo, from its stop at the NaN to the source line of its origin, in one click", seconds
        )


def main():
    benchmarks = {
        "graphs": benchmark_graphs,
        "cards": benchmark_cards,
        "live": benchmark_live,
        "demo": benchmark_demo,
    }
    table = ResultTable("The page")
    with launch_chromium() as browser:
        for name in sys.argv[1:] or benchmarks:
            with tempfile.TemporaryDirectory() as directory:
                benchmarks[name](table, browser, Path(directory))


if __name__ == "__main__":
    main()
