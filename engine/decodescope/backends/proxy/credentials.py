"""The credentials that a request's body holds, such as those for an MCP server."""

from decodescope.backends.server.link.redaction import HIDDEN
from decodescope.protocols.protocol import Body, objects_in

_FIELDS = ("authorization", "authorization_token", "api_key")


def take_credentials(body: Body) -> list[tuple[str, str]]:
    """Hides them in the body, and returns each with its name. Schemas lie deeper, and stay."""
    holders = [body, *objects_in([body.get("extra_body")])]
    holders += objects_in(body.get("tools")) + objects_in(body.get("mcp_servers"))
    places = [(holder, name) for holder in holders for name in _FIELDS]
    for holder in holders:
        for headers in objects_in([holder.get("headers"), holder.get("extra_headers")]):
            places += ((headers, name) for name in headers)
    taken = []
    for fields, name in places:
        if (value := fields.get(name)) and isinstance(value, str):
            taken.append((name, value))
            fields[name] = HIDDEN
    return taken
