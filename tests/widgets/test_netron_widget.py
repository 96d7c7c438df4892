"""The Python half of the Netron widget and of the offline file."""

import base64
import re

import pytest

from nbtools.base.display import present
from nbtools.graph.diff import compare
from nbtools.graph.view import View
from nbtools.render.page import Page
from nbtools.widgets import offline
from nbtools.widgets.netron.assets import netron_bundle
from nbtools.widgets.netron.widget import NetronWidget
from tests.graph.stacks import node_named, stack
from tests.widgets.pane import unpack

pytestmark = pytest.mark.quick


def test_the_bundle_leaves_out_what_phones_home_or_expires():
    assert not {"browser", "index"} & set(unpack(netron_bundle())["modules"])


def test_views_share_one_netron_until_it_is_closed():
    first, second = (View({"m": stack()}).widget for _ in range(2))
    assert first._netron is second._netron
    first._netron.close()
    assert View({"m": stack()}).widget._netron.comm is not None


def test_a_widget_lets_go_of_its_former_viewer():
    old, new = View({"m": stack()}), View({"m": stack()}, "head")
    widget = NetronWidget(old)
    late_click = {"go": unpack(widget._screen)["address"]}
    widget.viewer = new
    new.show("embed")
    screen = widget._screen
    old.show("model.h.1")
    widget._receive(widget, late_click, [])
    assert widget._screen == screen


def test_an_unexpected_exception_shows_in_the_widget():
    view = View({"m": stack()})
    widget = view.widget
    view.watch(lambda event: 1 / 0)
    widget._receive(widget, {"reveal": "head"}, [])
    assert widget.error.startswith("ZeroDivisionError")


def test_a_document_with_no_panes_leaves_netron_out():
    assert "<script" not in present("document", [Page("title")], "Report")


def test_a_document_over_its_budget_still_holds_every_entry(monkeypatch):
    monkeypatch.setattr(offline, "MAX_BOXES", 1)
    after = stack(fused=True)
    node_named(after, "head:project").op_type = "Gemm"
    html = present("document", [compare({"m": stack()}, {"m": after}).view()], "Report")
    recording = unpack(base64.b64decode(re.search(r'<script type="application/gzip">(.*?)<', html)[1]))
    entries = recording["screens"][recording["start"]]["entries"]
    assert len(entries) == 2
    assert set(recording["screens"]) == {entry["to"] for entry in entries}
