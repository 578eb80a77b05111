"""What the optimiser gains on grammars with the faults that it knows."""

import random
import string

from benchmarks.common import Row
from decodescope.backends.local.engine import Engine
from decodescope.spec.groups.grammar import Grammar
from decodescope.spec.groups.model import DEFAULT_MODEL
from decodescope.studies.grammar_bench.client import run_grammar_bench
from decodescope.studies.grammar_bench.contract import GrammarBenchSpec
from decodescope_assets import EXAMPLES


def _cases():
    any_json = (EXAMPLES / "any_json.gbnf").read_text()
    letters = random.Random(0)
    words = {"".join(letters.choices(string.ascii_lowercase, k=9)) for _ in range(10_000)}
    choice = "root ::= " + " | ".join(f'"{word}"' for word in sorted(words))
    chain = f'root ::= {"word? " * 50}"."\nword ::= [a-z]+ " "?'
    return [
        ("`any_json.gbnf`", any_json, "xgrammar", 100),
        ("a chain of 50 optional words", chain, "llama.cpp", 20),
        ("a choice among 10,000 words", choice, "llama.cpp", 20),
        ("`any_json.gbnf`", any_json, "llama.cpp", 1),
    ]


def rows(device):
    with Engine() as engine:
        for title, text, name, target in _cases():
            spec = GrammarBenchSpec(
                grammar=Grammar(format="gbnf", text=text),
                tokenizer=DEFAULT_MODEL,
                engines=[name],
                optimize=True,
            )
            found = run_grammar_bench(engine, spec)
            speedup, optimised = found.engines[name].speedup or 0, found.optimised
            bound = "at least " if optimised.speedup_is_lower_bound else ""
            yield Row(
                f"The optimiser's gain in mean mask time: {title}, on {name}",
                f"at least {target}×",
                f"{bound}{speedup:,.0f}×, to {optimised.mask_mean_us:,.0f} µs",
                speedup >= target,
            )
