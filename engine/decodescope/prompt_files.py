"""Reads a set of prompts."""

import json
from pathlib import Path
from typing import Any

from decodescope.errors import DecodescopeError
from decodescope.files import read_text

MAX_FILE_LENGTH = 200_000_000


def read_prompts(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl", ".json"):
        raise DecodescopeError(f"Cannot tell the format of {path}. Name it .txt, .jsonl or .json.")
    text = read_text(path, MAX_FILE_LENGTH)
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if suffix == ".txt" or not lines:
        prompts = list(lines.values())
    elif suffix == ".jsonl":
        places = {f"Line {number} of {path}": line for number, line in lines.items()}
        prompts = [_prompt(_parse(line, place), place) for place, line in places.items()]
    elif isinstance(items := _parse(text, str(path)), list):
        prompts = [_prompt(item, f"Item {n} of {path}") for n, item in enumerate(items, 1)]
    else:
        raise DecodescopeError(f"{path} should hold a list of prompts.")
    if not prompts:
        raise DecodescopeError(f"{path} holds no prompts.")
    return prompts


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DecodescopeError(f"{place} is not JSON: {error}.") from error


def _prompt(item: Any, place: str) -> str:
    if isinstance(item, dict):
        item = {key.strip().lower(): value for key, value in item.items()}.get("prompt")
    if not isinstance(item, str):
        raise DecodescopeError(f'{place} should be a string, or an object with a "prompt" string.')
    return item
