"""A page object that locates elements by role and accessible name."""

from urllib.parse import urlencode


def find_by_role(parent, role, name):
    """Return the element in `parent` with `role` and exactly the accessible `name`."""
    return parent.get_by_role(role, name=name, exact=True)


def click_button(parent, name):
    """Click the button `name` in `parent`."""
    find_by_role(parent, "button", name).click()


def submit_text(parent, name, text):
    """Type `text` into the text box `name` in `parent`, and press Enter."""
    find_by_role(parent, "textbox", name).fill(text)
    find_by_role(parent, "textbox", name).press("Enter")


def select_option(parent, name, option):
    """Select the label `option` in the drop-down list `name` in `parent`."""
    find_by_role(parent, "combobox", name).select_option(label=option)


def find_health_pill(parent):
    """Return the first health pill in `parent`."""
    return parent.get_by_role("img", name="Health:").first


class Dashboard:
    """One browser tab that shows the page."""

    def __init__(self, page):
        self.page = page
        self.status = find_by_role(page, "status", "Status")
        self.nodes = find_by_role(page, "region", "Nodes")
        self.graph = find_by_role(page, "region", "Graph")
        self.source = find_by_role(page, "region", "Source")
        self.run_slider = find_by_role(page, "slider", "Time cursor")
        self.run_field = find_by_role(page, "textbox", "Run")
        self.current_row = find_by_role(page, "table", "Tensors").locator("[aria-current=true]")
        self.selected_node = find_by_role(page, "article", "Selected node")
        self.tooltip = page.get_by_role("tooltip")

    def open_view(self, url, cards=(), **view):
        """Navigate to `url` with `cards` and the `view` fields in its hash, and return this dashboard."""
        self.page.goto(
            f"{url}#{urlencode(view | {'cards': [urlencode(card) for card in cards]}, doseq=True)}"
        )
        return self

    def click_button(self, name):
        """Click the button `name`."""
        click_button(self.page, name)

    def select_tab(self, name):
        """Click the tab `name`."""
        find_by_role(self.page, "tab", name).click()

    def find_text(self, text):
        """Return the first element that contains `text`."""
        return self.page.get_by_text(text).first

    def find_row(self, tensor):
        """Return the table row of `tensor`."""
        return find_by_role(self.page, "row", tensor)

    def find_card(self, tensor):
        """Return the card of `tensor`."""
        return find_by_role(self.page, "article", f"Card {tensor}")

    def find_box(self, name):
        """Return the graph box of the node or group `name`."""
        return find_by_role(self.graph, "group", name)

    def find_line(self, line_number):
        """Return the source line with `line_number`."""
        return find_by_role(self.source, "listitem", f"line {line_number}")

    def find_line_containing(self, code):
        """Return the source line that contains `code`."""
        return self.source.get_by_role("listitem").filter(has_text=code)

    def find_breakpoint(self, name):
        """Return the breakpoint checkbox of the node, scope or line `name`."""
        return find_by_role(self.page, "checkbox", f"Breakpoint on {name}")

    def click_menu_item(self, target, item):
        """Open the context menu of `target`, and click `item`."""
        target.click(button="right")
        find_by_role(self.page, "menuitem", item).click()

    def get_camera_style(self):
        """Return the style attribute that holds the graph's pan and zoom."""
        return self.graph.locator(".graph-canvas").get_attribute("style")


def get_relative_position(element, x_fraction, y_fraction):
    """Return the pixel position at `x_fraction` of the width and `y_fraction` of the height of `element`."""
    element.wait_for()
    box = element.bounding_box()
    return {"x": box["width"] * x_fraction, "y": box["height"] * y_fraction}
