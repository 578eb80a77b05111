"""The stages of a step. Their columns, labels and colours all come from this table."""

from typing import NamedTuple


class TimedStage(NamedTuple):
    label: str
    # The main stages have Okabe and Ito's colours, for colour-blind users.
    colour: str
    # For a legend, where the label is too long.
    short_label: str = ""
    # Whether its work can run on a GPU, and so has a time on that clock too.
    on_device: bool = False
    # What a run must have for the stage to run.
    needs_grammar: bool = False
    needs_drafter: bool = False
    needs_server: bool = False


# In the order in which a step runs them.
TIMED_STAGES = {
    "schedule": TimedStage("Scheduling", "#4f6d7a", "Schedule", needs_server=True),
    "draft": TimedStage("Draft", "#56c8e9", on_device=True, needs_drafter=True),
    "forward": TimedStage("Forward", "#3d8fcb", on_device=True),
    "grammar_mask": TimedStage("Grammar mask", "#d55e00", "Mask", needs_grammar=True),
    "mask_apply": TimedStage("Mask apply", "#e69f00", "Apply", on_device=True, needs_grammar=True),
    "sampling": TimedStage("Sampling", "#009e73", on_device=True),
    "verify": TimedStage("Verify", "#8fc06a", on_device=True, needs_drafter=True),
    "rollback": TimedStage("Rollback", "#a8763e", needs_drafter=True),
    "grammar_rollback": TimedStage(
        "Grammar rollback", "#8c3b12", "Undo", needs_grammar=True, needs_drafter=True
    ),
    "grammar_advance": TimedStage("Grammar advance", "#d9cd2b", "Advance", needs_grammar=True),
    "probe": TimedStage("Profiler", "#cc79a7", on_device=True),
}
# With what is left over, these add up to the step.
STEP_PARTS = TIMED_STAGES | {
    "stalled": TimedStage("Stalled", "#7b68c8"),
    "unaccounted": TimedStage("Unaccounted", "#8b929c"),
}
STAGE_LABELS = {name: stage.label for name, stage in STEP_PARTS.items()}
GRAMMAR_STAGES = tuple(name for name, stage in TIMED_STAGES.items() if stage.needs_grammar)
SPECULATION_STAGES = tuple(name for name, stage in TIMED_STAGES.items() if stage.needs_drafter)
DEVICE_STAGES = tuple(name for name, stage in TIMED_STAGES.items() if stage.on_device)
STALL_CAUSES = ("descheduled", "gc", "compile")


def stages_of_a_run(has_grammar: bool, speculates: bool, is_served: bool = False) -> list[str]:
    """The others are absent, not zero."""
    return [
        stage
        for stage in TIMED_STAGES
        if (has_grammar or stage not in GRAMMAR_STAGES)
        and (speculates or stage not in SPECULATION_STAGES)
        and (is_served or not TIMED_STAGES[stage].needs_server)
    ]
