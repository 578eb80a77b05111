"""The fields of the set-up form."""

from typing import get_args

from decodescope.sampling.samplers import ORDERS, SAMPLERS
from decodescope.spec.run_spec import SLO_PRESETS, Detail, Dtype, FimOrder, RuntimeName
from decodescope_app.gui.form.fields import Field

MODEL = {
    "device": Field(
        "Device",
        "auto is CUDA, else MPS, else the CPU.",
        choices=("auto", "cuda", "mps", "cpu"),
        editable=True,
    ),
    "dtype": Field("Dtype", "auto is the checkpoint's.", choices=get_args(Dtype)),
    "revision": Field("Revision", "A hub model's branch, tag or commit.", "latest"),
}
DECODING = {
    "sampling.temperature": Field("Temperature", "Divides the logits. 0 is greedy."),
    "sampling.top_k": Field("Top-k", "Keeps the k likeliest tokens. 0 is off."),
    "sampling.top_p": Field("Top-p", "Keeps the likeliest tokens that together reach p. 1 is off."),
    "sampling.min_p": Field("Min-p", "Keeps tokens at least p times the likeliest. 0 is off."),
    "sampling.repetition_penalty": Field("Repetition", "Penalises earlier tokens. 1 is off."),
    "sampling.seed": Field("Seed", "The same seed and settings repeat a run."),
    "max_tokens": Field("Token limit", "The most tokens to generate."),
    "min_tokens": Field("Min tokens", "EOS is suppressed for so many. This changes the outputs."),
    "stop": Field(
        "Stop strings",
        "Strings that end the output, each in double quotes as in JSON.",
        r'none; for example "\n\n", "END"',
        span=4,
    ),
}
LIMITS = {
    "preset": Field(
        "MLPerf's limits", "Fills in the two limits.", choices=("", *SLO_PRESETS), span=2
    ),
    "limits.ttft_ms": Field("TTFT, ms", "The limit at the 99th percentile.", "no limit"),
    "limits.tpot_ms": Field("TPOT, ms", "The limit at the 99th percentile.", "no limit"),
}
REQUESTS = {
    "batch_size": Field(
        "Batch size",
        "Requests decoded at once: by default the concurrency, or 1. A single prompt is copied.",
        "auto",
    ),
    "concurrency": Field("Concurrency", "A request arrives whenever one of so many ends.", "all"),
    "rate": Field("Requests a second", "They arrive at this Poisson rate.", "all at once", span=2),
} | LIMITS
ENGINE = {
    "sampling.sampler": Field(
        "Sampler",
        "A sampler's name, or FILE.py:FUNCTION.",
        choices=tuple(SAMPLERS),
        editable=True,
        span=2,
    ),
    "sampling.order": Field(
        "Order",
        "The order of stages for our sampler, or that a file follows: a preset, or a list.",
        "its own",
        ("", *ORDERS),
        editable=True,
        span=2,
    ),
    "runtime": Field(
        "Runtime",
        "auto: CUDA graphs on a GPU, and a static cache for a batch. compiled: also torch.compile. "
        "static: no graphs. eager: the model's own cache, one request at a time.",
        choices=get_args(RuntimeName),
    ),
    "detail": Field(
        "Record", "timing leaves out the distribution probe.", choices=get_args(Detail)
    ),
    "threads": Field("Threads", "CPU threads for torch.", "auto"),
    "keep_logits": Field(
        "Keep logits",
        "Places in the output whose full logits are kept, beside 0, 4, 16 and 64.",
        "5, 17",
    ),
}
_TOKEN = "Its text or its id, in place of the one that was found."
FIM = {
    "fim.prefix_token": Field("Prefix", _TOKEN, "found"),
    "fim.suffix_token": Field("Suffix", _TOKEN, "found"),
    "fim.middle_token": Field("Middle", _TOKEN, "found"),
    "fim.order": Field(
        "Order",
        "PSM is prefix, suffix, middle token. joined is CodeLlama's suffix-first form.",
        choices=("", *get_args(FimOrder)),
    ),
    "fim.end_tokens": Field("More end tokens", "Texts or ids, with spaces between.", span=4),
}
SPECULATION = {
    "speculation.draft": Field(
        "Drafter",
        "ngram copies from the text so far, and mtp uses the checkpoint's own heads. "
        "Or type a smaller model with the same vocabulary.",
        "none, or a model",
        ("", "ngram", "mtp"),
        editable=True,
        span=3,
    ),
    "speculation.max_draft_len": Field("Length", "Drafts in a round, 0 to 32.", "auto"),
    "speculation.suffix_threshold": Field(
        "Copy after", "Copy the draft from the text after a match of so many tokens.", "auto"
    ),
    "speculation.relaxed": Field(
        "Relaxed",
        "Accepts more inside thinking spans, and so changes the output.",
        choices=("no", "yes"),
    ),
    "speculation.relaxed_topk": Field("… top-k", "Among so many likeliest tokens.", "1"),
    "speculation.relaxed_delta": Field(
        "… delta", "Within so much probability of the likeliest.", "0"
    ),
    "speculation.baseline": Field(
        "Baseline", "Time the same tokens without drafts afterwards.", choices=("yes", "no")
    ),
}
LOCATION = {
    "ssh": Field(
        "Host",
        "What you would type after ssh. It must log in without a password.",
        "this computer",
        span=2,
    ),
    "python": Field(
        "Python",
        "One that has this version of decodescope, and torch.",
        "this one, or python3",
        span=2,
    ),
}
