"""Whether an open window changes the figures."""

from PySide6.QtCore import QEventLoop

from benchmarks.common import Row, alternate, ratio, record, spec_for
from decodescope.analysis.timing.stages import decode_steps, stage_times
from decodescope.session.stages import stages_of_a_run
from decodescope_app.gui.window import Window
from decodescope_app.qt import application


def rows(device):
    spec = spec_for(device, max_tokens=100 if device == "cpu" else 1000)
    application(headless=False)
    window = Window()
    window.resize(1440, 900)
    window.show()
    window.draw()
    window.form.fill(spec)

    def in_window():
        window.live.ended.connect((loop := QEventLoop()).quit)
        window.run()
        loop.exec()
        return decode_steps(window.playhead.session)

    shown, headless = alternate(
        in_window, lambda: decode_steps(record(window.live.engine, spec)), pairs=16
    )
    window.close()
    for stage in (*stages_of_a_run(has_grammar=True, speculates=False), "total"):
        change = ratio(
            *([stage_times(it, stage).mean() for it in side] for side in (shown, headless))
        )
        figure = f"Window open against headless: mean of `{stage}`"
        if stage == "total":
            yield Row("… the whole step, stalls included", "", change.percent(), None)
        else:
            yield Row(figure, "within 3%", change.percent(), change.within(0.97, 1.03))
