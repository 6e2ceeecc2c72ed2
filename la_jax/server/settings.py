"""What the operator chose, and the limits that every request is held to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MOST_IMAGES = 8  # in one prompt
MOST_CLASSES = 256
MOST_QUERIES = 16  # phrases or sentences
MOST_CHARACTERS = 8000  # of all those together
MOST_TOKENS = 8192  # of an answer, unless the server's own default is higher
MOST_TILES = 256
MOST_TASKS = 1000  # in one of Label Studio's requests


@dataclass(frozen=True)
class Settings:
    model: str = "la-jax"  # its name, which shows no folders
    version: str = "la-jax"  # changes with the model and with `options`
    options: Mapping[str, Any] = field(default_factory=dict)  # defaults, for `Locator.ask`
    api_key: str = field(default="", repr=False)
    is_local: bool = True  # only this machine can connect
    server_names: tuple[str, ...] = ()  # that requests may call it by, besides loopback's
    image_hosts: tuple[str, ...] = ()
    label_studio_url: str = ""
    label_studio_key: str = field(default="", repr=False)
    label_studio_timeout: float = 100  # seconds
    max_queue: int = 64
    max_body: int = 32  # MB
    max_pixels: int = 50  # millions
    scene_memory: int = 1000  # MB
