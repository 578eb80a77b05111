"""No text is cut off and no plot is squeezed, in any tab, on a small screen or a large one."""

import pytest
from PySide6.QtWidgets import QComboBox, QLabel, QScrollArea, QTreeWidget, QTreeWidgetItem, QWidget

from clipping import clipped
from shown_results import walk_the_tabs

# A title bar and a task bar take this much of a screen's height.
FRAME = 68


@pytest.mark.parametrize("screen", [(1366, 768), (3840, 2160)])
@pytest.mark.parametrize("switches_theme", [False, True])
def test_every_tab_fits(window, tmp_path, screen, switches_theme):
    window.draw()
    if switches_theme:
        window.toolbar.switch_theme.trigger()
    window.resize(*(size := (screen[0], screen[1] - FRAME)))
    problems = {}
    for name in walk_the_tabs(window, tmp_path):
        problems[name] = clipped(window)
        area = window.dashboard.page.parent().parent()
        assert isinstance(area, QScrollArea)
        if hidden := area.verticalScrollBar().maximum():
            problems[name].append(f"{hidden} px are below the window's edge")
        assert window.size().toTuple() == size
    assert len(problems) > 20
    report = "\n".join(f"{name}: {texts}" for name, texts in problems.items() if texts)
    assert not report, report


def test_the_walk_sees_what_is_clipped(qtbot):
    qtbot.addWidget(parent := QWidget())
    box, table = QComboBox(parent), QTreeWidget(parent)
    box.addItem("llguidance")
    table.addTopLevelItem(QTreeWidgetItem(["Whole step"]))
    table.header().setStretchLastSection(False)
    table.setColumnWidth(0, 40)
    wrapped = QLabel("a few short words", parent, wordWrap=True)
    for widget in (QLabel("Unaccounted", parent), box, wrapped):
        widget.setFixedSize(50, 18)
    parent.show()
    texts = " ".join(clipped(parent))
    assert all(text in texts for text in ("Unaccounted", "llguidance", "Whole step", "short words"))
