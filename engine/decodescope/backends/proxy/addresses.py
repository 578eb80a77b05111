"""What a user is told of a recording: where to send, and what is kept."""

LOOPBACK, USUAL_PORT = "127.0.0.1", 8900


def environment(url: str) -> dict[str, str]:
    """The variables that the official SDKs read."""
    return {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url, "OLLAMA_HOST": url}


def what_is_saved(keeps_text: bool) -> str:
    if keeps_text:
        return "The prompts and the replies are saved in the session. Keys are not."
    return "Only times, counts and numeric settings are saved, and no text."
