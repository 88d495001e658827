"""The tensor table and the tensor cards."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.browser import stores
from tests.browser.dashboard import (
    click_button,
    find_by_role,
    find_health_pill,
    get_relative_position,
    select_option,
    submit_text,
)

_LIST_CANVAS_COLORS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return [...new Set(Array.from({ length: data.length / 4 }, (_, i) => data.slice(4 * i, 4 * i + 3).join()))];
}"""


def test_tensor_table_formats_every_value_kind(open_recording):
    dashboard = open_recording("value_kinds", run=0)
    expect(dashboard.find_row("scalar:0").get_by_role("cell")).to_have_text(
        ["scalar:0", "0", "1", "float32", "scalar", "1.7e-05", "", ""]
    )
    find_health_pill(dashboard.find_row("matrix:0")).hover()
    expect(dashboard.tooltip).to_contain_text(
        re.compile(r"NaN0.*zero1.*positive11.*min0max11mean5\.5std3\.45205")
    )
    expect(find_by_role(dashboard.page, "list", "Health legend")).to_have_text(
        re.compile(r"NaN.*-inf.*negative.*zero.*positive.*\+inf")
    )
    for name, text in {
        "half": "bfloat16",
        "words": '"café ☕", "<script>alert(1)</script>\\xff"',
        "empty": "[0, 3]empty",
        "weights": "not kept",
        "served": "~0",
        "unset": "uninitialized",
        stores.HTML_INJECTION_NAME: stores.HTML_INJECTION_NAME,
    }.items():
        find_by_role(dashboard.page, "textbox", "Find tensors").fill(name)
        expect(dashboard.find_row(f"{name}:0")).to_contain_text(text)
    find_by_role(dashboard.page, "textbox", "Find tensors").fill("")
    dashboard.click_button("Non-finite")
    expect(find_by_role(dashboard.page, "table", "Tensors")).to_have_attribute("aria-rowcount", "1")
    expect(find_health_pill(dashboard.find_row("spiky:0"))).to_have_accessible_name(
        "Health: 1 NaN, 539,998 zero, 1 positive"
    )


def test_plot_type_follows_rank_and_time_slice_adds_an_axis(open_recording):
    dashboard = open_recording("value_kinds")
    for name, latest_plot, history_plot in [
        ("scalar", None, "Line chart"),
        ("vector", "Line chart", "Heat map"),
        ("matrix", "Heat map", "Channel grid"),
        ("maps", "Channel grid", "Channel grid"),
        ("photos", "RGB images", "RGB images"),
    ]:
        dashboard.find_row(f"{name}:0").click()
        card = dashboard.find_card(f"{name}:0")
        expect(
            find_by_role(card, "img", latest_plot) if latest_plot else card.get_by_text("0.000102")
        ).to_be_visible()
        expect(find_by_role(card, "textbox", "Time slice")).to_have_value("-1")
        submit_text(card, "Time slice", ":")
        expect(card.locator("svg text", has_text="run").first).to_be_visible()
        expect(find_by_role(card, "img", history_plot)).to_be_visible()


def test_tooltip_shows_exact_value_at_unsliced_index(open_recording):
    dashboard = open_recording(
        "value_kinds", cards=[{"tensor": "matrix:0", "slice": "[::-1, 2:]"}, {"tensor": "big:0"}]
    )
    heat_map = find_by_role(dashboard.find_card("matrix:0"), "img", "Heat map")
    heat_map.hover(position=get_relative_position(heat_map, 0.75, 0.1))
    expect(dashboard.tooltip).to_have_text("[2, 3] 11.5")
    expect(dashboard.find_card("matrix:0").get_by_label("Color bar")).to_contain_text("2.5")
    expect(find_by_role(dashboard.find_card("matrix:0"), "img", "Axes")).to_contain_text("axis 1axis 0")
    line = find_by_role(dashboard.find_card("big:0"), "img", "Line chart")
    line.hover(position=get_relative_position(line, 0.9, 0.5))
    expect(dashboard.tooltip).to_contain_text(str(2**62 + 3))


def test_downsampling_preserves_nan_and_outlier(open_recording):
    card = open_recording("value_kinds", tensor="spiky:0").find_card("spiky:0")
    assert set(find_by_role(card, "img", "Heat map").evaluate(_LIST_CANVAS_COLORS)) == {
        "68,1,84",
        "253,231,37",
        "204,47,44",
    }
    expect(card).to_contain_text("Each point shows the extremes")


def test_image_axes_are_selectable(open_recording):
    card = open_recording("value_kinds", tensor="photos:0").find_card("photos:0")
    assert "255,255,191" in find_by_role(card, "img", "RGB images").evaluate(_LIST_CANVAS_COLORS)
    select_option(card, "View", "Channels")
    expect(card).to_contain_text("tiles: axis 0 \N{MULTIPLICATION SIGN} axis 3")
    select_option(card, "Y axis", "axis 0")
    expect(card).to_contain_text("tiles: axis 1 \N{MULTIPLICATION SIGN} axis 3")
    click_button(card, "Enlarge")
    expect(find_by_role(card.get_by_role("dialog"), "img", "Channel grid")).to_be_visible()


def test_invalid_slice_replaces_plot_with_error(open_recording):
    card = open_recording("value_kinds", tensor="matrix:0").find_card("matrix:0")
    expect(find_by_role(card, "img", "Heat map")).to_be_visible()
    for field, text, reason in [
        ("Slice", "7", "index 7 is out of range for axis 0 of shape [3, 4]"),
        ("Slice", "a:b", "'a' is not an integer"),
        ("Slice", "1, 2", None),
        ("Time slice", "99", "there is no entry 99"),
    ]:
        submit_text(card, field, text)
        expect(card.get_by_role("alert") if reason else card.locator("output")).to_contain_text(
            reason or "6.5"
        )
        expect(find_by_role(card, "img", "Heat map")).to_have_count(0)


def test_card_supports_grid_histogram_health_and_download(open_recording):
    dashboard = open_recording("model", tensor="x:0", run=2)
    card, values = dashboard.find_card("x:0"), stores.compute_model_values(2)["x"]
    select_option(card, "View", "Numbers")
    expect(find_by_role(card, "cell", str(values[0, 0]))).to_be_visible()
    click_button(card, "Next columns")
    expect(find_by_role(card, "cell", str(values[7, 4]))).to_be_visible()
    select_option(card, "View", "Histogram")
    find_by_role(card, "img", "Histogram").hover(
        position=get_relative_position(find_by_role(card, "img", "Histogram"), 0.99, 0.5)
    )
    expect(dashboard.tooltip).to_contain_text("to 6.6: 1 element")
    submit_text(card, "Slice", "::2, 7")
    submit_text(card, "Time slice", "-2:")
    with dashboard.page.expect_download() as download:
        click_button(card, "Download as .npy")
    assert download.value.suggested_filename == "x_0.npy"
    np.testing.assert_array_equal(
        np.load(download.value.path()), [stores.compute_model_values(run)["x"][::2, 7] for run in (1, 2)]
    )
    submit_text(card, "Time slice", "-1")
    select_option(card, "View", "Health over time")
    find_by_role(card, "img", "Health over time").click(
        position=get_relative_position(find_by_role(card, "img", "Health over time"), 0.99, 0.5)
    )
    expect(dashboard.run_field).to_have_value(str(stores.RUN_COUNT - 1))


def test_jump_to_first_nan_moves_cursor_and_highlights_element(open_recording):
    dashboard = open_recording("model", tensor="gradients/Log_grad:0", run=3)
    card = dashboard.find_card("gradients/Log_grad:0")
    click_button(card, "Jump to first NaN")
    expect(dashboard.run_field).to_have_value(str(stores.FIRST_NON_FINITE_RUN))
    expect(card.locator("td[aria-current=true]")).to_have_text("NaN")


def test_missing_value_is_labeled_and_not_drawn_as_zero(open_recording):
    dashboard = open_recording("budget", cards=[{"tensor": "wide:0", "slice": "0"}], run=0)
    card = dashboard.find_card("wide:0")
    expect(card).to_contain_text("Its value was evicted")
    expect(dashboard.find_row("wide:0")).to_contain_text("evicted")
    submit_text(card, "Time slice", ":")
    expect(card).to_contain_text(re.compile(r"The values of \d+ of 60 entries were evicted"))
    find_by_role(card, "img", "Line chart").hover(
        position=get_relative_position(find_by_role(card, "img", "Line chart"), 0.2, 0.5)
    )
    expect(dashboard.tooltip).to_contain_text("no value")

    cards = [
        {"tensor": "growing:0", "time": ":"},
        *({"tensor": f"{name}:0"} for name in ("weights", "waves", "served")),
    ]
    dashboard = open_recording("value_kinds", cards=cards)
    expect(dashboard.find_card("growing:0")).to_contain_text("The shape changes over time")
    expect(dashboard.find_card("weights:0")).to_contain_text("Only its health was kept")
    expect(dashboard.find_card("waves:0")).to_contain_text("Drawn by magnitude")
    expect(dashboard.find_card("served:0")).to_contain_text("run 5 (inferred)")
