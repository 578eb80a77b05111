"""Tells which server is at an address, and which of its models is meant."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from decodescope.backends.server.dialects.dialect import Ask, Dialect, ListedModel
from decodescope.backends.server.dialects.llama_cpp import LlamaServer
from decodescope.backends.server.dialects.ollama import Ollama
from decodescope.backends.server.dialects.sglang import Sglang
from decodescope.backends.server.dialects.trtllm import Trtllm
from decodescope.backends.server.dialects.vllm import Vllm
from decodescope.backends.server.link.link import Link
from decodescope.errors import DecodescopeError
from decodescope.formatting import excerpt, listed

_BY_OWNER = {dialect.owner: dialect for dialect in (LlamaServer, Vllm, Sglang, Trtllm)}
# A gateway may answer so for its list of models, and still serve one that is named.
_NO_LIST = (200, 401, 403, 404, 405, 501)


class _Listing(msgspec.Struct):
    data: list[ListedModel] | None


class Recognised(NamedTuple):
    dialect: type[Dialect]
    models: list[ListedModel]
    # Why there are none, if so.
    problem: str


def recognise(link: Link, ask: Ask) -> Recognised:
    address = link.address
    reply = ask(f"{address.api}/models")
    if reply.status not in _NO_LIST:
        hint = "" if reply.status else " Check the URL, and that the server is running."
        raise DecodescopeError(f"{address.url} cannot be used. {link.explain(reply)}{hint}")
    listing = reply.parsed(_Listing)
    models = (listing and listing.data) or []
    problem = "" if reply.status == 200 else link.explain(reply)
    if models and (dialect := _BY_OWNER.get(models[0].owned_by)):
        return Recognised(dialect, models, problem)
    # Ollama's models are owned by whoever published them.
    is_ollama = listing and all(
        key in (ask(f"{address.root}/api/{route}").parsed(dict[str, Any]) or ())
        for route, key in (("version", "version"), ("tags", "models"))
    )
    return Recognised(Ollama if is_ollama else Dialect, models, problem)


def choose_model(server: Recognised, url: str, name: str | None) -> ListedModel:
    """A server that has one model answers to any name, so the name is checked here."""
    names = listed([model.id for model in server.models])
    if name is None:
        if len(server.models) == 1:
            return server.models[0]
        if server.models:
            raise DecodescopeError(
                f"{url} has several models: {names}. Choose one with --model, or in Settings."
            )
        # Azure's URL names the model, and has no list of them.
        if deployment := re.search(r"/deployments/([^/]+)", url):
            return ListedModel(unquote(deployment[1]))
        remedy = server.problem or "Check the URL, or name the model with --model."
        raise DecodescopeError(f"{url} lists no models. {remedy}")
    for model in server.models:
        if name.lower() in map(str.lower, server.dialect.names_of(model)):
            return model
    # Others may serve more than they list, and refuse a wrong name themselves.
    if server.dialect is Dialect:
        return ListedModel(name)
    raise DecodescopeError(
        f"{url} has no model {excerpt(name, 100)}. It has: {names}. Choose one with --model, or "
        "in Settings."
    )


def model_or_any(server: Recognised, name: str) -> ListedModel:
    """For a request that an application wrote, whose model is the server's to refuse."""
    for model in server.models:
        if name.lower() in map(str.lower, server.dialect.names_of(model)):
            return model
    answers_to_any = server.dialect is LlamaServer and len(server.models) == 1
    return server.models[0] if server.models and (answers_to_any or not name) else ListedModel(name)
