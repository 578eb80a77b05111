"""A live run or a replay draws only what is new, and still ends with the right picture."""

import time

import numpy as np
import pytest
from PySide6.QtCore import QEvent, QObject
from PySide6.QtWidgets import QApplication

from clipping import settle
from decodescope_app.gui.state.pacer import Pacer
from paper import paper_session, save


@pytest.fixture
def whole():
    """1,500 tokens in lines of nine, with uneven times."""
    times = np.random.default_rng(0).uniform(1, 2, 1500)
    pieces = [b"\n" if index % 9 == 8 else b" w%d" % (index % 50) for index in range(1500)]
    session = paper_session(pieces, grammar=True, forward_ms=5, sampling_ms=times)
    session.steps["grammar_mask_ms"] = times[::-1]
    return session


def begin(window, session, tmp_path):
    window.open(save(session, tmp_path / "a.h5"))
    window.playhead.load(session.until(0))
    settle()


def on_screen(widget):
    """What has been painted so far. `grab` would paint it all again."""
    window = widget.window()
    corner = widget.mapTo(window, widget.rect().topLeft())
    image = window.screen().grabWindow(window.winId()).toImage()
    return image.copy(widget.rect().translated(corner))


class Paints(QObject):
    def __init__(self):
        super().__init__()
        self.areas = {}

    def eventFilter(self, widget, event):
        if event.type() == QEvent.Type.Paint:
            self.areas[widget] = event.rect()
        return False


def test_frame_by_frame_gives_the_picture_that_painting_it_all_does(window, whole, tmp_path):
    begin(window, whole, tmp_path)
    dashboard = window.dashboard
    widgets = [*(plot.canvas for plot in dashboard.timing.plots), dashboard.output.area.viewport()]
    for count in [*range(1, 40, 3), *range(40, 700, 37), *range(701, 712)]:
        window.playhead.grow(whole.until(count))
        settle()
        for widget in widgets if count in (37, 711) else ():
            painted = on_screen(widget)
            assert painted == widget.grab().toImage().convertToFormat(painted.format())
    bars, times = dashboard.timing.plots[1].bars, whole.steps["sampling_ms"][:711]
    assert bars.group > 1
    slowest = [times[first : first + bars.group].max() for first in range(0, 711, bars.group)]
    assert [bar.times[0] for bar in bars.bars] == slowest


def test_a_frame_paints_a_strip_of_each_plot_and_no_axis(window, whole, tmp_path):
    begin(window, whole, tmp_path)
    window.playhead.grow(whole.until(75))
    settle()
    QApplication.instance().installEventFilter(paints := Paints())
    window.playhead.grow(whole.until(77))
    settle()
    QApplication.instance().removeEventFilter(paints)
    for plot in window.dashboard.timing.plots:
        assert 0 < paints.areas[plot.canvas].width() < 30
        assert plot.plot.viewport() not in paints.areas
    area = window.dashboard.output.area
    assert paints.areas[area.viewport()].height() <= area.line_height


def test_the_figures_catch_up_when_a_run_stalls(qtbot, window, whole, tmp_path):
    begin(window, whole, tmp_path)
    for count in (5, 6, 7):
        window.playhead.grow(whole.until(count))
    qtbot.waitUntil(lambda: window.dashboard.summary.figures["tokens"].text() == "7")
    qtbot.waitUntil(lambda: window.toolbar.slider.value() == 7)


def test_a_costly_view_is_drawn_less_often(qtbot, monkeypatch):
    clock, drawn = {"wall": 0.0, "cpu": 0.0}, []
    pacer = Pacer(None, catch_up=lambda: None)

    def view(cost):
        def draw():
            clock["cpu"] += cost
            drawn.append(cost)

        return draw

    views = [view(0.003), view(0.048)]
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: clock["wall"])
        patch.setattr(time, "thread_time", lambda: clock["cpu"])
        for frame in range(1000):
            clock["wall"] = frame / 10
            pacer.draw_what_is_due(views, share=0.01)
    # With 2 ms for painting, each has half a second of the 100.
    assert (drawn.count(0.003), drawn.count(0.048)) == pytest.approx((100, 10), rel=0.1)


@pytest.mark.parametrize("axis", ["tokens", "time"])
def test_a_zoomed_replay_follows_the_playhead(window, whole, tmp_path, axis):
    window.open(save(whole, tmp_path / "a.h5"))
    playhead, plot = window.playhead, window.dashboard.timing.plots[1]
    window.dashboard.axis.choose(axis)
    playhead.timeline.fit(playhead.session, (900, 940))
    width = np.ptp(plot.canvas.x_range)
    playhead.toggle()
    for _ in range(12):
        playhead.advance(330)
        assert plot.bars.bars[-1].step == playhead.position - 1
        assert plot.cursor_x() is not None and np.ptp(plot.canvas.x_range) == pytest.approx(width)
    assert playhead.position > 300
    playhead.seek(1400)
    assert plot.bars.bars[-1].step == 1399


def test_a_zoom_follows_a_live_run_only_from_its_end(window, whole, tmp_path):
    begin(window, whole, tmp_path)
    playhead, plot = window.playhead, window.dashboard.timing.plots[1]
    playhead.grow(whole.until(100))
    playhead.timeline.fit(playhead.session, (70, 99))
    playhead.grow(whole.until(200))
    assert plot.bars.bars[-1].step == 199
    playhead.timeline.fit(playhead.session, (10, 39))
    playhead.grow(whole.until(300))
    assert plot.canvas.x_range == (9.5, 39.5)
