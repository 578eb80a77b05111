"""What is wrong with a run's prompts, gathered by kind."""

from collections.abc import Mapping

from pydantic import BaseModel

from decodescope.session.info import PromptCheck
from decodescope.spec.run_spec import RunSpec


class Problem(BaseModel):
    # That of the first prompt to have it. It goes on from the prompt's name.
    text: str
    # Among the spec's distinct prompts.
    indices: list[int]


def add_problems(problems: dict[str, Problem], index: int, texts: Mapping[str, str]) -> None:
    """`texts` are one prompt's, by kind."""
    for kind, text in texts.items():
        problems.setdefault(kind, Problem(text=text, indices=[])).indices.append(index)


def prompt_name(spec: RunSpec, index: int) -> str:
    return spec.prompts[index].title(index) if spec.prompts else "The prompt"


def as_checks(spec: RunSpec, problems: Mapping[str, Problem]) -> list[PromptCheck]:
    checks = []
    for kind, problem in problems.items():
        first, *others = problem.indices
        more = f" The same holds for {len(others):,} more." if others else ""
        message = f"{prompt_name(spec, first)} {problem.text}{more}"
        # A single prompt fills the batch with copies of itself.
        requests = problem.indices if spec.prompts else range(spec.slots)
        checks.append(PromptCheck(kind=kind, requests=tuple(requests), message=message))
    return checks
