"""The offline file, opened from disk with no network."""

import numpy as np
import pytest
from playwright.sync_api import expect

from nbtools.base.display import present
from nbtools.generation.result import Sound
from nbtools.graph.diff import compare
from nbtools.graph.view import View
from nbtools.render.page import Page, Text
from tests.browser.lab import box, pane
from tests.graph.stacks import marked_up, node_named, stack

pytestmark = pytest.mark.browser

MARKUP = "</script><img src=x onerror=alert(1)>$title"


@pytest.fixture
def opened(tab, tmp_path):
    def open_(*results, title="Report"):
        file = tmp_path / "report.html"
        file.write_text(present("document", results, title), encoding="utf-8")
        tab.set_clock_ahead(200)
        tab.page.goto(file.as_uri())
        return tab.page

    yield open_
    assert tab.errors == []
    assert tab.hosts == set()


def test_entries_move_both_panes_and_nodes_have_details(opened):
    changed = stack(fused=True)
    node_named(changed, "head:project").op_type = "Gemm"
    page = opened(Page("History", [Text("One step")]), compare({"m": stack()}, {"m": changed}).view())
    expect(page.get_by_text("One step")).to_be_visible()
    before, after = pane(page, 0), pane(page, 1)
    expect(before.locator("[data-mark=removed]")).to_have_count(3)

    page.locator(".nbv-entry", has_text="Gemm").click()
    expect(box(before, "head:project")).to_contain_text("MatMul")
    box(after, "head:project").click()
    expect(page.locator(".nbv-card")).to_contain_text("head.weight: float32[16, 16]")
    expect(page.locator("footer")).to_contain_text("Copyright (c) Lutz Roeder")


def test_next_skips_the_repeats_that_the_file_has_no_room_for(opened, monkeypatch):
    monkeypatch.setattr("nbtools.widgets.offline.MAX_BOXES", 0)
    changed = stack(fused=True)
    node_named(changed, "head:project").op_type = "Gemm"
    comparison = compare({"m": stack()}, {"m": changed}).view()
    page = opened(comparison)
    for label, entry in [("Next", 1), ("Previous", 0)]:
        page.get_by_role("button", name=label).click()
        expect(page.locator(".nbv-entry").nth(entry)).to_have_attribute("aria-current", "true")
        expect(page.get_by_role("alert")).to_contain_text("skipped")


def test_blocks_open_and_markup_stays_text(opened):
    page = opened(View({"m": marked_up(MARKUP)}), title=MARKUP)
    frame = pane(page)
    expect(page.locator("h1")).to_have_text(MARKUP)
    box(frame, MARKUP).click()
    expect(page.locator(".nbv-card")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)

    frame.get_by_text("Open block 0").click()
    expect(box(frame, "model.h.0:residual")).to_be_attached()
    page.get_by_role("button", name="Back").click()
    expect(box(frame, "[model.h.*]")).to_be_visible()


def test_the_pages_own_policy_lets_a_clip_play(opened):
    clip = np.zeros((1, 1, 8000))
    page = opened(Sound(sequences=np.zeros((1, 0)), audio=clip, sampling_rate=16000, audio_lengths=[8000]))
    expect(page.locator("audio")).to_have_js_property("duration", 0.5)
