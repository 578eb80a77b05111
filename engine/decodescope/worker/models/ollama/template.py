"""Has Ollama itself make the prompt of one of its models. Its templates are Go programs."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from decodescope.errors import DecodescopeError, first_line
from decodescope.protocols.ollama import as_ollamas_message
from decodescope.spec.run_spec import RunSpec
from decodescope.stacks.ollama_store import OllamaModel
from decodescope.stacks.request_fields import OLLAMAS_THINKING_SWITCHES
from decodescope.worker.models.gguf_files import find_gguf
from decodescope.worker.models.ollama.process import (
    MODEL_NAME,
    ollama_program,
    private_ollama,
)
from decodescope.worker.models.progress import OnProgress
from decodescope.worker.tokenization.template import Chat, Template

# It loads the model before it renders anything.
_SECONDS = 600
_THIS_COMPUTER = ("localhost", "127.0.0.1", "0.0.0.0")
_USE_THE_SERVER = (
    "Put the program `ollama` on the PATH, profile Ollama itself with --server URL, or skip the "
    "template with --raw."
)
# The prompts of the last model, by their requests, so that a sweep starts Ollama only once.
_remembered: dict[str, dict[str, str]] = {}


class _NoOllamaError(Exception):
    """No prompt can be had, so it is not one prompt's fault."""


class _OllamaTemplate(Template):
    adds_no_bos = True

    def __init__(
        self,
        tokenizer: Any,
        spec: RunSpec,
        model: OllamaModel,
        running: ExitStack,
        report: OnProgress,
    ) -> None:
        super().__init__(tokenizer)
        self._name, self._template = spec.model, spec.ollama_template
        self._model, self._report = model, report
        self.stops = model.stops
        key = repr((model, self._template))
        self._prompts = _remembered.get(key, {})
        _remembered.clear()
        _remembered[key] = self._prompts
        self._running = running
        self._ask: Callable[[dict[str, Any]], Any] | None = None

    def apply(self, chat: Chat, add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise DecodescopeError("cannot be rendered by Ollama without the assistant's turn.")
        body: dict[str, Any] = {"messages": list(map(as_ollamas_message, chat.messages))}
        body |= {"tools": chat.tools} if chat.tools else {}
        for name, value in chat.arguments.items():
            if name not in OLLAMAS_THINKING_SWITCHES:
                raise DecodescopeError(
                    f"has the template argument {name}, and Ollama takes only think. Leave it out."
                )
            body["think"] = value
        if (key := json.dumps(body)) not in self._prompts:
            self._prompts[key] = self._render(body)
        return self._prompts[key]

    def _render(self, body: dict[str, Any]) -> str:
        rendering = {"_debug_render_only": True, "stream": False, "truncate": False}
        try:
            self._ask = self._ask or self._connect()
            status, answer = self._ask(body | rendering)
            if status == 400:
                raise DecodescopeError(f"was refused by Ollama: {answer['error']}.")
            if status != 200:
                raise OSError(answer["error"])
            if "_debug_info" not in answer:
                raise OSError("this version does not show its prompts")
            return str(answer["_debug_info"].get("rendered_template", ""))
        except ConnectionRefusedError as error:
            raise _NoOllamaError(
                f"Only Ollama can make the prompt of {self._name}, and none is running at "
                f"OLLAMA_HOST. {_USE_THE_SERVER}"
            ) from error
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise _NoOllamaError(
                f"Only Ollama can make the prompt of {self._name}, and that failed: "
                f"{first_line(error).rstrip('.')}. {_USE_THE_SERVER}"
            ) from error

    def _connect(self) -> Callable[[dict[str, Any]], Any]:
        self._report("Asking Ollama for the prompt", None)
        # An Ollama that is too old to render answers instead, which this keeps short.
        options: dict[str, Any] = {"num_predict": 1}
        if program := ollama_program():
            port = self._running.enter_context(private_ollama(program, self._model, self._template))
            # It computes nothing, so it needs no GPU and hardly any cache.
            name, options = MODEL_NAME, options | {"num_gpu": 0, "num_ctx": 256, "use_mmap": True}
        elif (named := _port_of_the_users()) and not self._template:
            name, port = self._name, named
        else:
            raise OSError("Ollama was not found")

        def ask(body: dict[str, Any]) -> Any:
            connection = HTTPConnection("127.0.0.1", port, timeout=_SECONDS)
            with closing(connection):
                request = json.dumps(body | {"model": name, "options": options})
                connection.request(
                    "POST", "/api/chat", request, {"Content-Type": "application/json"}
                )
                reply = connection.getresponse()
                return reply.status, json.load(reply)

        return ask


def _port_of_the_users() -> int | None:
    """Only of an Ollama on this computer that the user has named, as in a container."""
    address = urlsplit(f"//{os.environ.get('OLLAMA_HOST', '').removeprefix('http://')}")
    return (address.port or 11434) if address.hostname in _THIS_COMPUTER else None


@contextmanager
def template_of(
    spec: RunSpec, model: OllamaModel | None, tokenizer: Any, report: OnProgress
) -> Iterator[Template | None]:
    """None for a model that is not Ollama's. Ollama runs from the first prompt until this ends."""
    if not model:
        yield None
        return
    with ExitStack() as running:
        try:
            yield _OllamaTemplate(tokenizer, spec, model, running, report)
        except _NoOllamaError as error:
            raise DecodescopeError(str(error)) from error


def ollama_model_of(spec: RunSpec) -> OllamaModel | None:
    """Also of a GGUF file that is given a template of Ollama's, as in a Modelfile."""
    files = find_gguf(spec.model, spec.revision)
    if files and (files.ollama or spec.ollama_template):
        return files.ollama or OllamaModel({"model": files.path}, {}, {})
    if spec.ollama_template:
        raise DecodescopeError(
            f"A template of Ollama's needs a GGUF, and {spec.model} is not one. Leave it out."
        )
    return None
