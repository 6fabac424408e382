"""The kinds of values that flags take. Each function reads one, or says what is wrong with it."""

import argparse
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress

import fng


def file(text: str) -> str:
    if not os.path.isfile(path := os.path.expanduser(text)):
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return path


def size(text: str) -> int:
    if parts := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(I?)B?", text.upper()):
        count = int(float(parts[1]) * (1024 if parts[3] else 1000) ** (1 + "KMGT".index(parts[2])))
        if count:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a size above 0 with a unit, such as 80GB or 1.5TiB")


def size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0+(\.0+)? ?([KMGT]I?)?B?", text.upper()) else size(text)


def speed(text: str) -> float:
    """In bytes a second. A small b stands for bits, as it does on a network card."""
    if parts := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kKmMgGtT]i?)(B|b|bit)(?:/s|ps)", text):
        with suppress(argparse.ArgumentTypeError):
            return size(parts[1] + parts[2]) / (1 if parts[3] == "B" else 8)
    raise argparse.ArgumentTypeError(f"{text!r} is not a speed above 0 with a unit, such as 40GB/s or 2.5Gbit/s")


def duration(text: str) -> float:
    """In seconds."""
    if parts := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mu]?)s", text.replace("µ", "u")):
        return float(parts[1]) / {"": 1, "m": 1e3, "u": 1e6}[parts[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is not a time with a unit, such as 0.2ms or 50us")


def picture(text: str) -> str:
    if not text.lower().endswith((".png", ".svg", ".pdf")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .png, .svg or .pdf")
    if not os.path.isdir(folder := os.path.dirname(text) or "."):
        raise argparse.ArgumentTypeError(f"there is no folder {folder!r}. Make it first")
    return text


def mesh(text: str) -> tuple[int, int]:
    replicas, cross, columns = text.lower().partition("x")
    if not cross:
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh's shape, such as 2x4")
    return whole(1, 32)(replicas), whole(1, 32)(columns)


def whole(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            return fng.check_count("it", int(text), least, most)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}") from None

    return convert


def number(least: float, most: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= float(text) <= most and math.isfinite(float(text)):
                return float(text)
        except ValueError:
            pass
        wanted = f"of at least {least:g}, such as 1.5" if most == math.inf else f"from {least:g} to {most:g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}")

    return convert


def prose(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8. Convert it, for example with iconv") from None
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty. Give some text")
    return text


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or "/" in host:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 192.168.1.2:29500")
    return host.strip("[]"), whole(1, 65535)(port)


def origin(text: str) -> str:
    """As a browser sends it."""
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+/?", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{text!r} is not one origin, such as https://chat.example.org")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))


def key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text := text.strip()):
        raise argparse.ArgumentTypeError("a key must be printable ASCII with no spaces, and cannot be empty")
    return text
