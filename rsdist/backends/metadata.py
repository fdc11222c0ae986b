"""What ranks tell each other in a handshake: nested tuples of strings, numbers and None.

A training loop repeats the same few, so both directions are cached.
"""

import functools
import json
from typing import Any


def frozen(value: Any) -> Any:
    """Turns the lists that JSON makes back into tuples."""
    return tuple(map(frozen, value)) if isinstance(value, list) else value


@functools.lru_cache(256)
def encode(details: Any) -> bytes:
    return json.dumps(details).encode()


@functools.lru_cache(256)
def decode(*texts: bytes) -> tuple[Any, ...]:
    return tuple(frozen(json.loads(text)) for text in texts)
