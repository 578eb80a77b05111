"""The options with which a server is started, as far as findings advise them."""

from typing import NamedTuple


class Flag(NamedTuple):
    name: str
    other_names: tuple[str, ...] = ()

    @property
    def is_a_variable(self) -> bool:
        return not self.name.startswith("-")

    def spelt(self, value: object) -> str:
        return f"{self.name}{'=' if self.is_a_variable else ' '}{value}"


# By what each sets, and then by the stack.
FLAGS = {
    "slots": {
        "llama.cpp": Flag("--parallel", ("-np",)),
        "ollama": Flag("OLLAMA_NUM_PARALLEL"),
        "vllm": Flag("--max-num-seqs"),
    },
    "prompt_piece": {
        "llama.cpp": Flag("--batch-size", ("-b",)),
        "vllm": Flag("--max-num-batched-tokens"),
    },
    "loaded_models": {"ollama": Flag("OLLAMA_MAX_LOADED_MODELS")},
}
PROGRAMS = {"llama.cpp": "llama-server", "ollama": "Ollama", "vllm": "vLLM"}


def flag_value(purpose: str, stack: str | None, value: int) -> dict[str, str] | None:
    """As a finding holds it. None if the stack has no such flag."""
    flag = FLAGS[purpose].get(stack or "")
    return {flag.name: str(value)} if flag else None


def flag_named(name: str) -> Flag:
    return next(flag for own in FLAGS.values() for flag in own.values() if flag.name == name)


def start_with(stack: str | None, flags: dict[str, str]) -> str:
    """To begin a sentence with."""
    spelt = " ".join(flag_named(name).spelt(value) for name, value in flags.items())
    return f"Start {PROGRAMS[stack or '']} with `{spelt}`"
