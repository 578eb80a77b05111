"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

from decodescope.session.target import check_session_target

TrustRemoteCode = Annotated[
    bool,
    Option("--trust-remote-code", help="Run the Python code that ships with a session's model."),
]
Ssh = Annotated[
    str | None,
    Option(envvar="DECODESCOPE_SSH", help="Run the model, or --launch, on this host, over ssh."),
]
Python = Annotated[
    str | None,
    Option(
        envvar="DECODESCOPE_PYTHON",
        help="Run the model with this Python interpreter, locally or on the --ssh host.",
    ),
]
ServerUrl = Annotated[
    str | None,
    Option(
        "--server",
        metavar="URL",
        help="Send the requests to this llama-server, Ollama, vLLM, SGLang, trtllm-serve or other "
        "OpenAI-compatible server.",
    ),
]
Launch = Annotated[
    str | None,
    Option(
        metavar="COMMAND",
        help="Start the server with this command, which holds {port} and each {NAME} to vary.",
    ),
]
ApiKeyEnv = Annotated[
    str | None,
    Option(metavar="VARIABLE", help="The environment variable that holds the server's API key."),
]
Output = Annotated[Path | None, Option("--output", "-o", help="Also save the result (.h5).")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing file.")]
Repeats = Annotated[
    int | None,
    Option(
        min=1,
        max=1000,
        help=(
            "How many times to run each configuration. Default: as many as fit in one to three "
            "minutes."
        ),
    ),
]
TrustedSamplers = Annotated[
    list[str] | None,
    Option("--sampler", help="Allow this sampler file, which a session names, to run."),
]
TrustedDrafts = Annotated[
    list[str] | None,
    Option("--draft", help="With --trust-remote-code, allow this draft model's code to run too."),
]
Threshold = Annotated[
    float | None,
    Option(
        min=0,
        help="Exit 1 if a latency, the throughput or a stage is at least this many percent worse.",
    ),
]


def check_output(output: Path | None, overwrite: bool) -> None:
    if output:
        check_session_target(output, overwrite)
