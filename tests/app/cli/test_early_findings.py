"""The terminal gives the findings before the further passes, and then what those add."""

import json

from decodescope.analysis.findings import Finding, findings
from decodescope.presentation.session_report import session_blocks
from paper import paper_session


def test_the_findings_come_first_and_once_and_json_stays_one_object(cli, tmp_path, tiny_model):
    (tmp_path / "a.regex").write_text("[a-z]{50}")
    words = "run", "--model", tiny_model, "--prompt", "Hi", "--max-tokens", 4, "--overwrite"
    words += "-o", "a.h5", "--grammar", "a.regex", "--grammar-strategy", "sample-first"
    early, _, later = cli(*words).stdout.partition("\n\n")
    assert early.startswith("Findings\n") and "cut off" in early and "cut off" not in later
    assert later.startswith(("No further findings.", "From the further passes"))
    assert json.loads(cli(*words, "--json").stdout)["grammar"]["distortion"]


def test_a_pass_may_change_a_finding_add_one_or_rule_one_out():
    session = paper_session([b"a"] * 5, finish="length")
    (cut_off,) = findings(session)

    def additions(*shown):
        return list(next(session_blocks(session, shown=list(shown))).lines)

    assert additions(cut_off) == []
    assert additions(cut_off._replace(advice=""))[0].startswith(
        f"1. {cut_off.title}. {cut_off.message}"
    )
    ruled_out, added = additions(Finding("cut_string", "A string was cut."))
    assert ruled_out == "1. This was ruled out: A string was cut."
    assert added.startswith(f"2. {cut_off.title}. {cut_off.message}")
