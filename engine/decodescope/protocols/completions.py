"""OpenAI's Completions, for raw text. Its replies differ from a chat's only in a field's name."""

from decodescope.protocols.chat import Chat
from decodescope.protocols.protocol import Body, renamed


class Completions(Chat):
    name, title = "completions", "Completions"
    routes = r"/(v\d\w*|deployments/[^/]+)/completions"
    usual_route = "/v1/completions"

    def write_request(self, common: Body) -> tuple[str, Body]:
        fields = {name: value for name, value in common.items() if name != "logprobs"}
        return "/completions", renamed(fields, top_logprobs="logprobs")
