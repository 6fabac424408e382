"""The bytes of each token."""

import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode


class Vocabulary:
    """It is only read once it is made, so any thread may use it.

    Attributes:
        added: the text of each token that the tokenizer matches as a whole.
        special: those of them that are no part of an answer's text.
        adds_space: whether encoding puts a space before a text, which decoding takes off again.
    """

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {number: each.content for number, each in added.items()}
        self.special = {number for number, each in added.items() if each.special}
        alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self._bytes: dict[int, bytes] = {}
        is_bytes = "\u0120" in "".join(tokenizer.tokenize("a b"))
        for piece, number in tokenizer.get_vocab().items():
            if number in self.added:
                self._bytes[number] = self.added[number].encode()
            elif is_bytes and all(map(alphabet.__contains__, piece)):
                self._bytes[number] = bytes(map(alphabet.__getitem__, piece))
            elif byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                self._bytes[number] = bytes.fromhex(byte[1])
            else:
                self._bytes[number] = piece.replace("\u2581", " ").encode()
        self.adds_space = b"".join(self[each] for each in tokenizer.encode("a", add_special_tokens=False)) == b" a"

    def __getitem__(self, token: int) -> bytes:
        """A model may have more logits than its tokenizer has tokens."""
        return self._bytes.get(token, b"")
