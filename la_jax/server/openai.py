"""OpenAI's chat completions: images and a sentence in, the model's own markup out."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from la_jax.labelling.questions import Words
from la_jax.result import Result
from la_jax.server.bodies import EventStream, described, image_bytes, parsed, service_of
from la_jax.server.errors import AsciiJSON, Refusal
from la_jax.server.service import Checked, Service
from la_jax.server.settings import MOST_IMAGES

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_END = "<|im_end|>"
_SYSTEM = "You are a helpful assistant."
_STARTED = int(time.time())
# Options that we lack, each with the values at which it changes nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "stop": ([], _END, [_END]),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "min_p": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "skip_special_tokens": (False,),
    "spaces_between_special_tokens": (False,),
}
_FOR_BOOKKEEPING = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
)


class ImageUrl(BaseModel):
    url: str


class Part(BaseModel):
    type: str
    text: str = ""
    image_url: ImageUrl | str | None = None


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Chat(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="any name: the server has one model")
    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    mode: str | None = None
    guard: bool | None = None
    template: str | None = None


@router.get("/models")
async def models(request: Request) -> Response:
    return AsciiJSON({"object": "list", "data": [_model(request)]})


@router.get("/models/{name:path}")
async def model(request: Request) -> Response:
    return AsciiJSON(_model(request))


@router.post("/chat/completions", openapi_extra=described(Chat))
async def complete(request: Request) -> Response:
    """A choice also has `detections`, `points` and `stop_reason`, as /v1/detect gives them."""
    service, chat = service_of(request), await parsed(request, Chat)
    options, (urls, text) = _options(chat), _question(chat.messages)
    images = [await image_bytes(url, service.settings) for url in urls]
    checked = await service.check(images, Words(prompt=[text]), **options)
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
    head |= {"model": service.settings.model}
    if chat.stream:
        with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        return EventStream(request.url.path, _chunks(service, checked, head, with_usage))
    (result,) = await service.answer(checked)
    message = {"role": "assistant", "content": result.answer.removesuffix(_END)}
    choice = {"index": 0, "message": message, "logprobs": None} | _ending(result)
    body = {"object": "chat.completion", "choices": [choice], "usage": _usage(checked, result)}
    return AsciiJSON(head | body)


def _model(request: Request) -> dict[str, object]:
    name = service_of(request).settings.model
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "la-jax"}


def _options(chat: Chat) -> dict[str, Any]:
    for name, value in (chat.model_extra or {}).items():
        if (
            value is not None
            and value not in _NEUTRAL.get(name, ())
            and name not in _FOR_BOOKKEEPING
        ):
            raise Refusal(f"{name[:80]} is not supported: leave it out.", field=name[:80])
    names = {"temperature", "top_p", "top_k", "repetition_penalty", "mode", "guard", "template"}
    limit = chat.max_tokens if chat.max_completion_tokens is None else chat.max_completion_tokens
    options = chat.model_dump(include=names) | {"max_new_tokens": limit}
    options["top_k"] = 0 if chat.top_k == -1 else chat.top_k  # SGLang's word for "off"
    # Without a seed, these clients expect another sample each time.
    return options | {"seed": secrets.randbits(31) if chat.seed is None else chat.seed % 2**31}


def _question(messages: list[Message]) -> tuple[list[str], str]:
    urls, texts = list[str](), list[str]()
    for message in messages:
        content = message.content or ""
        parts = [Part(type="text", text=content)] if isinstance(content, str) else content
        if message.role in ("system", "developer"):
            if "".join(part.text for part in parts).strip() not in ("", _SYSTEM):
                raise Refusal("A system message is not supported: leave it out.", field="messages")
            continue
        if message.role != "user" or urls or texts:
            raise Refusal(
                "The model answers one question: send a single user message.", field="messages"
            )
        for part in parts:
            if part.type == "text":
                texts.append(part.text)
            elif part.type == "image_url" and (url := part.image_url):
                urls.append(url if isinstance(url, str) else url.url)
            else:
                refused = f"A part of type {part.type[:40]} is not supported"
                raise Refusal(f"{refused}: send text and image_url.", field="messages")
    if not 0 < len(urls) <= MOST_IMAGES:
        raise Refusal(
            f"The message has {len(urls)} images: give 1 to {MOST_IMAGES}.", field="messages"
        )
    return urls, "".join(texts)


def _ending(result: Result) -> dict[str, object]:
    record = result.to_dict()
    found = {name: record[name] for name in ("detections", "points", "stop_reason")}
    return {"finish_reason": "length" if result.stop_reason == "length" else "stop"} | found


def _usage(request: Checked, result: Result) -> dict[str, int]:
    prompt, answer = request.prompt_tokens, len(result.token_ids)
    return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}


async def _chunks(
    service: Service, request: Checked, head: dict[str, Any], with_usage: bool
) -> AsyncGenerator[object, None]:
    head, sent = head | {"object": "chat.completion.chunk"}, 0

    def chunk(delta: dict[str, str], **more: object) -> dict[str, object]:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None} | more]}

    yield chunk({"role": "assistant", "content": ""})
    async with contextlib.aclosing(service.stream(request)) as updates:
        async for (result,), *_ in updates:
            if result and len(text := result.answer.removesuffix(_END)) > sent:
                yield chunk({"content": text[sent:]})
                sent = len(text)
    assert result
    yield chunk({}, **_ending(result))
    if with_usage:
        yield head | {"choices": [], "usage": _usage(request, result)}
    yield "[DONE]"
