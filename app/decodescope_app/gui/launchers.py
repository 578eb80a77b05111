"""From the form and a tab's controls to work for the engine. None if the user cancels."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QFileDialog

from decodescope.backends.local.engine import Engine
from decodescope.errors import DecodescopeError
from decodescope.session.session import Session
from decodescope.spec.run_spec import RunSpec, validated
from decodescope.studies.grammar_bench.spec import GrammarBenchSpec
from decodescope.studies.grammar_bench.texts import file_sample, session_samples
from decodescope.studies.sampler_check.cases import built_in_cases, file_case, session_case
from decodescope.studies.sampler_check.spec import SamplerCheckSpec
from decodescope_app.gui.state.run_thread import Work

if TYPE_CHECKING:
    from decodescope_app.gui.tabs.grammar_bench import GrammarBenchTab
    from decodescope_app.gui.tabs.sampler_check import SamplerCheckTab


def comparing(
    engine: Engine, spec: RunSpec, view: "GrammarBenchTab", session: Session | None
) -> Work | None:
    if not spec.grammar:
        raise DecodescopeError("There is no grammar to compare. Choose one in Set-up.")
    source = view.source.currentData()
    samples = session_samples(session) if session and source == "session" else []
    if source == "files":
        names = QFileDialog.getOpenFileNames(view, "Texts to feed")[0]
        if not (samples := [file_sample(Path(name)) for name in names]):
            return None
    settings = spec.model_dump(include={"grammar", "revision", "trust_remote_code"}) | {
        "tokenizer": spec.model,
        "seed": spec.sampling.seed,
        "samples": samples,
        "blame": view.blame.isChecked(),
        "scaling": view.scaling.isChecked(),
    }
    return partial(engine.compare, validated(GrammarBenchSpec, settings))


def verifying(
    engine: Engine, spec: RunSpec, view: "SamplerCheckTab", session: Session | None
) -> Work | None:
    source = view.source.currentData()
    settings = {name: [value] for name, value in spec.sampling.params._asdict().items()}
    if source.startswith("built-in"):
        cases = built_in_cases({} if source == "built-in" else settings)
        described = "the built-in rows"
    elif source == "session":
        if not session:
            raise DecodescopeError("There is no session. Run one, or choose other rows.")
        cases, described = [session_case(session, settings)], "the session's logits"
    elif name := QFileDialog.getOpenFileName(view, "Rows to verify on", "", "Arrays (*.npy)")[0]:
        cases = [file_case(Path(name), source == "probabilities", settings)]
        described = f"the rows of {Path(name).name}"
    else:
        return None
    asked = spec.sampling.model_dump(include={"sampler", "order", "seed"})
    asked |= {"device": spec.device, "draws": view.draws.text().strip()}
    return partial(engine.verify, validated(SamplerCheckSpec, asked), cases, described)
