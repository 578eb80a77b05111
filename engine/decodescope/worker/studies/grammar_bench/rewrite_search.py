"""Tries each rewrite of a GBNF in turn, and keeps those that pay."""

from collections.abc import Callable

from decodescope.grammar.gbnf.optimiser.editing import patched
from decodescope.grammar.gbnf.optimiser.rewrites import REWRITES
from decodescope.grammar.gbnf.optimiser.shapes import innermost_first
from decodescope.grammar.gbnf.parser import parse_gbnf
from decodescope.grammar.gbnf.rules import Rules
from decodescope.studies.grammar_bench.contract import KeptRewrite
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.studies.grammar_bench import analyses
from decodescope.worker.studies.grammar_bench.analyst import Analyst
from decodescope.worker.studies.grammar_bench.race import Race, Timed, masks_in_common

_MAX_TRIMS = 12


class RewriteSearch:
    """Each rewrite gets an equal share of the time that is left, so a slow one starves no other."""

    def __init__(
        self,
        race: Race,
        analyst: Analyst,
        first: Timed,
        costliest_rules: Callable[[Timed, float], list[str]],
    ) -> None:
        """`costliest_rules` is given the seconds that it may take."""
        self._race, self._budget, self._analyst = race, race.budget, analyst
        self._costliest_rules = costliest_rules
        # The part of the budget that is kept for the later rewrites.
        self._reserved_seconds = 0.0
        self.best = first
        self.kept: list[KeptRewrite] = []
        # The grammar after each of those.
        self.steps: list[Timed] = []
        self.tried = 0
        self.problem = ""
        # The kinds that a limit kept from being tried in full.
        self.cut_short: list[str] = []

    def run(self, report: OnProgress) -> None:
        kinds = list(REWRITES)
        seconds = self._budget.seconds_left / len(kinds)
        idle = self._analyst.collect(seconds, analyses.idle_rewrites, self.best.text).items
        for done, kind in enumerate(kinds):
            if kind in idle and not self.kept:
                continue
            report(f"Timing a rewrite: {REWRITES[kind].description}", done / len(kinds))
            later = len(set(kinds[done + 1 :]).difference(idle))
            self._reserved_seconds = self._budget.seconds_left * later / (later + 1)
            self._try_rewrite(kind)

    @property
    def _share_left(self) -> float:
        return max(0, self._budget.seconds_left - self._reserved_seconds)

    def _try_rewrite(self, kind: str) -> None:
        """On every rule at once; or, as one may gain what another loses, on the costliest alone."""
        made = self._analyst.collect(
            self._share_left / 2, analyses.rule_patches, kind, self.best.text
        )
        is_cut_short = bool(made.cut_off_by)
        if by_rule := dict(made.items):
            self.tried += 1
        for names in self._attempts(kind, by_rule):
            timed = self._time(by_rule, names, self.best)
            if not self._race.beats(timed, self.best):
                is_cut_short = is_cut_short or not self._share_left
                continue
            if masks_in_common(timed.trial, self.best.trial) is None:
                self.problem = "the engine computes different masks for the rewritten grammar"
                continue
            # Trials against a faster grammar are short, so the later rewrites now need less.
            self._reserved_seconds = min(self._reserved_seconds, self._budget.seconds_left / 2)
            names, self.best, is_trimmed = self._trimmed(by_rule, names, timed)
            self.steps.append(self.best)
            self.kept.append(
                KeptRewrite(
                    kind=kind,
                    rules=names,
                    description=REWRITES[kind].description,
                    needs_each_rule=is_trimmed,
                )
            )
            return
        if is_cut_short:
            self.cut_short.append(kind)

    def _attempts(self, kind: str, by_rule: dict[str, Rules]) -> list[list[str]]:
        """The rules to rewrite in each, the costliest first."""
        if len(by_rule) < 2:
            return [list(by_rule)] if by_rule else []
        costliest = self._costliest_rules(self.best, self._share_left / 4)
        ranked = [name for name in costliest if name in by_rule]
        everywhere = list(dict.fromkeys([*ranked, *by_rule]))
        if kind == "deterministic":
            # It writes out all that a rule refers to, so it also helps in every rule around the
            # guilty one. Those must be the first to be given back.
            everywhere = innermost_first(parse_gbnf(self.best.text), by_rule)
        return [everywhere, ranked[:1]] if ranked else [everywhere]

    def _time(self, by_rule: dict[str, Rules], names: list[str], against: Timed) -> Timed:
        text = patched(self.best.text, {name: by_rule[name] for name in names})
        return self._race.time(text, min(self._share_left, against.clearly_slower_seconds))

    def _trimmed(
        self, by_rule: dict[str, Rules], names: list[str], whole: Timed
    ) -> tuple[list[str], Timed, bool]:
        """Gives the user back each rule whose rewrite gains nothing. The cheap ones come last.

        It also tells whether every rule that is left was seen to be needed.
        """
        timed, chunks, trials = whole, [names[:1], names[1:]], 0
        while chunks and len(names) > 1:
            if trials == _MAX_TRIMS or not self._share_left:
                return names, timed, False
            chunk, trials = chunks.pop(), trials + 1
            if rest := [name for name in names if name not in chunk]:
                without = self._time(by_rule, rest, whole)
                if not self._race.beats(whole, without) and self._race.beats(without, self.best):
                    names, timed = rest, without
                    continue
            if half := len(chunk) // 2:
                chunks += [chunk[:half], chunk[half:]]
        return names, timed, len(names) == 1 or bool(self._share_left)
