"""All the protocols, and which one a request is in."""

import re

from decodescope.protocols.chat import Chat
from decodescope.protocols.completions import Completions
from decodescope.protocols.llama_cpp import LlamaCpp
from decodescope.protocols.messages import Messages
from decodescope.protocols.ollama import Ollama
from decodescope.protocols.protocol import Body, Protocol
from decodescope.protocols.responses import Responses

# llama.cpp's comes last, since the ends of two others' routes fit it too.
PROTOCOLS: dict[str, Protocol] = {
    kind.name: kind() for kind in (Chat, Completions, Responses, Messages, Ollama, LlamaCpp)
}


def protocol_at(url: str) -> Protocol | None:
    path = url.partition("?")[0].rstrip("/")
    return next((one for one in PROTOCOLS.values() if re.search(f"{one.routes}$", path)), None)


def protocol_of(body: Body, url: str = "") -> Protocol | None:
    """By its route, or else by its fields. None if neither tells."""
    shown = (protocol for protocol in PROTOCOLS.values() if protocol.is_shown_by(body))
    return protocol_at(url) or next(shown, None)
