"""The options of llama-cli, llama-completion and llama-server, by what becomes of them."""

import re

from decodescope.spec.prompt_sets.request_fields import NUMBERS

# Each option's other spellings.
_SPELLINGS = {
    "--model": "-m",
    "--hf-repo": "-hf -hfr",
    "--hf-file": "-hff",
    "--prompt": "-p",
    "--file": "-f",
    "--system-prompt": "-sys",
    "--system-prompt-file": "-sysf",
    "--reverse-prompt": "-r",
    "--escape": "-e",
    "--conversation": "-cnv",
    "--no-conversation": "-no-cnv --no-cnv",
    "--reasoning": "-rea",
    "--json-schema": "-j",
    "--json-schema-file": "-jf",
    "--n-predict": "-n --predict",
    "--seed": "-s",
    "--temperature": "--temp",
    "--typical-p": "--typical",
    "--mirostat-eta": "--mirostat-lr",
    "--mirostat-tau": "--mirostat-ent",
    "--logit-bias": "-l",
    "--sampler-seq": "--sampling-seq",
    "--num-thread": "-t --threads",
    "--num-gpu": "-ngl --gpu-layers --n-gpu-layers",
    "--flash-attn": "-fa",
    "--cache-type-k": "-ctk",
    "--cache-type-v": "-ctv",
    "--model-draft": "-md --spec-draft-model",
    "--hf-repo-draft": "-hfd -hfrd --spec-draft-hf",
    "--draft-max": "--draft --draft-n --spec-draft-n-max",
}
MAIN_SPELLING = {other: main for main, others in _SPELLINGS.items() for other in others.split()}
# Each is a request's field of the same name.
AS_FIELDS = frozenset(
    f"--{name.replace('_', '-')}"
    for name in (
        *(name for names in NUMBERS.values() for name in names),
        *("num_thread", "num_gpu", "dynatemp_range", "adaptive_target", "tfs"),
    )
)
# For each --spec-type that --draft-max does not bound, the option that does.
NGRAM_LENGTHS = {
    **{f"ngram-{kind}": f"--spec-ngram-{kind}-size-m" for kind in ("simple", "map-k", "map-k4v")},
    "ngram-mod": "--spec-ngram-mod-n-max",
}
WITH_A_VALUE = frozenset(
    (
        *NGRAM_LENGTHS.values(),
        *AS_FIELDS,
        *_SPELLINGS.keys() - {"--escape", "--conversation", "--no-conversation", "--flash-attn"},
        *("--samplers", "--dry-sequence-breaker", "--grammar", "--grammar-file"),
        *("--chat-template-kwargs", "--spec-type"),
    )
)
SWITCHES = frozenset(
    ("--escape", "--no-escape", "--conversation", "--no-conversation", "--ignore-eos")
)
# Unsupported, apart from this value, at which each changes nothing.
HARMLESS_VALUES = {
    "--reasoning-budget": "-1",
    **dict.fromkeys(("-gan", "--grp-attn-n", "--rope-scale", "--rope-freq-scale"), "1"),
}
# They decide where and how fast the model runs, and what is shown or served.
UNUSED = re.compile(
    r"""
    -(c|b|ub|tb|np|C|Cr|Cb|Crb|Cd|Crd|Cbd|kvo|nkvo|nr|dt|n?dio|devd?|otd?|n?cmoed?|sm|ts|mg|fit[tc]?
        |hft|v|lv|ctkd|ctvd|bs|co|ptc|sp|st|i|if|mli|gaw|td|tbd|ngld|a|cb|nocb|cpent|cram|ctxcp
        |kvu|no-kvu|lcd|lcs|mmu?|sps|to)
    |--(no-)?(
        ctx-size|u?batch-size|keep|parallel|swa-\w+|perf|kv-(offload|unified)|repack|host|port
        |threads-[\w-]+|cpu-[\w-]+|prio(-[\w-]+)?|poll(-[\w-]+)?|defrag-thold|mlock|mmap|direct-io
        |numa|device(-draft)?|override-tensor(-draft)?|n-cpu-moe(-draft)?|split-mode|tensor-split
        |main-gpu|fit(-\w+)?|check-tensors|op-offload|hf-token|log-[\w-]+|verbos(e|ity)|offline
        |verbose-prompt|display-prompt|color|context-shift|print-token-count|prompt-cache(-\w+)?
        |special|single-turn|interactive(-first)?|multiline-input|warmup|jinja|simple-io
        |reasoning-format|reasoning-budget-message|skip-chat-parsing|show-timings|backend-sampling
        |grp-attn-w|dynatemp-exp|adaptive-decay|penalize-nl|alias|tags|timeout|cont-batching
        |api-[\w-]+|ssl-[\w-]+|(web)?ui(-[\w-]+)?|path|reuse-port|metrics|props|slots?(-[\w-]+)?
        |cache-(idle-slots|prompt|reuse|ram|type-[kv]-draft)|ctx-checkpoints|checkpoint-[\w-]+
        |sleep-idle-seconds|models-(dir|max|autoload)|media-path|mmproj(-\w+)?|image-m(in|ax)-tokens
        |prefill-assistant|lookup-cache-\w+|spec-(draft|ngram)-[\w-]+|draft-[\w-]+
        |(n-)?gpu-layers-draft
    )
    """,
    re.VERBOSE,
)
