"""Stand-ins for GGUF files on the hub. Each has its file's first bytes, and a hole in place of the weights."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from fluidic_expert_fabric._core import CheckpointError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
# Only the first split has the vocabulary, which takes about 15 MB for 260,000 tokens.
_FIRST_BYTES, _LATER_BYTES = 48 << 20, 2 << 20


@contextmanager
def headers_only(name: str, keywords: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the keywords under which to read the headers. They change only if a download is saved."""
    file, revision = keywords.get("gguf_file"), keywords.get("revision")
    if file is None or os.path.exists(name) or os.path.isfile(os.path.expanduser(file)) or constants.HF_HUB_OFFLINE:
        yield name, keywords
        return
    count = int(match[2]) if (match := _SPLIT.fullmatch(file)) else 0
    files = (
        [f"{match[1]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)] if match and count else [file]
    )
    if all(isinstance(try_to_load_from_cache(name, each, revision=revision), str) for each in files):
        yield name, keywords
        return
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, os.path.basename(each)) for each in files]
        for each, path in zip(files, paths, strict=True):
            _fetch_start(
                hf_hub_url(name, each, revision=revision), path, _FIRST_BYTES if each == files[0] else _LATER_BYTES
            )
        yield folder, {"gguf_file": os.path.basename(paths[0])}


def _fetch_start(url: str, path: str, count: int) -> None:
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    try:
        with (
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
            open(path, "wb") as file,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send all.
            size = response.headers.get("Content-Range") or response.headers["Content-Length"]
            for chunk in response.iter_bytes():
                file.write(chunk)
                if file.tell() >= count:
                    break
            file.truncate(int(size.rpartition("/")[2]))
    except Exception as error:  # the HTTP client's own errors derive from nothing narrower
        raise CheckpointError(
            f"Cannot read the header of {url} ({str(error).strip().partition(chr(10))[0]}). Check the names and the "
            "revision, or download the file and pass its path."
        ) from error
