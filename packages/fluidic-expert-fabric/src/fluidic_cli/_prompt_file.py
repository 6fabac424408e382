"""A file of prompts."""

import json
from pathlib import Path

_MOST_BYTES = 256 << 20


def read_prompts(name: str) -> dict[int, str]:
    """By the number of their line. Blank lines do not count."""
    path = Path(name)
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{name} is larger than {_MOST_BYTES >> 20} MiB. Split it.")
    if path.suffix.lower() in (".json", ".csv", ".tsv"):
        raise ValueError(f"{name} would be read as one prompt on each line. Save it as .txt or .jsonl.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8, as its byte {error.start} shows. Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{name} has zero bytes, as UTF-16 does. Save it as UTF-8.")
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{name} has no prompt. Write one on each line.")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return lines
    return {number: _prompt_in(line, f"Line {number} of {name}") for number, line in lines.items()}


def _prompt_in(line: str, place: str) -> str:
    remedy = 'Write each line as {"prompt": "..."}.'
    try:
        value = json.loads(line)
        prompt = value.get("prompt") if isinstance(value, dict) else value
        if isinstance(prompt, str) and prompt.strip().encode():
            return prompt
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON ({error}). {remedy}") from None
    raise ValueError(f"{place} has no prompt. {remedy}")
