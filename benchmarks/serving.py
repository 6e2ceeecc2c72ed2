"""The server under load, and what it adds to `ask`: python -m benchmarks.serving"""

import argparse
import base64
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

from la_jax import Locator, demo, prompts

CLASSES = ["red square", "green circle"]


@contextlib.contextmanager
def server(*flags: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "la_jax.serve", "--port", "0", *flags]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as drain,
    ):
        assert process.stderr
        try:
            address = process.stderr.readline().split()[-1]
            drain.submit(process.stderr.read)
            with httpx.Client(base_url=address, timeout=600, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def body(image: bytes, classes: list[str], **more: object) -> str:
    return json.dumps({"image": base64.b64encode(image).decode(), "classes": classes, **more})


def gauge(client: httpx.Client, name: str) -> float:
    return float(re.findall(rf"^{name} (.*)", client.get("/metrics").text, re.MULTILINE)[0])


def load(requests: int, clients: int) -> None:
    """Half of the requests bring bytes that the server has not seen, so scenes come and go."""
    images = [(demo.SCENES / f"{number:02}.png").read_bytes() for number in (0, 1, 2, 4, 7)]
    with server("--model", "demo", "--precision", "exact", "--scene-memory", "20") as client:
        right = [client.post("/v1/detect", content=body(each, CLASSES)).json() for each in images]

        def one(number: int) -> str:
            chance = random.Random(number)
            at = chance.randrange(len(images))
            image = images[at] + chance.choice([b"", b"%d" % number])
            if number % 20 == 0:
                bad = chance.choice([body(image[:60], CLASSES), body(image, []), "{"])
                return (
                    "refused"
                    if client.post("/v1/detect", content=bad).status_code == 400
                    else "LOST"
                )
            text = body(image, CLASSES, stream=(stream := chance.random() < 0.2))
            if number % 20 == 10:
                head = f"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}"
                with socket.create_connection(("127.0.0.1", client.base_url.port or 0)) as leaving:
                    leaving.sendall(f"{head}\r\n\r\n{text}".encode()[: chance.choice([200, None])])
                    time.sleep(chance.uniform(0, 0.3))
                return "abandoned"
            reply = client.post("/v1/detect", content=text).text
            found = (
                json.loads(reply.split("data: ")[-1]).get("result") if stream else json.loads(reply)
            )
            return "answered" if found and found.get("answer") == right[at]["answer"] else "LOST"

        waits, memory, began = [], [], time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            outcomes = [pool.submit(one, number) for number in range(requests)]
            for tenth in range(1, 11):
                while not outcomes[requests * tenth // 10 - 1].done():
                    asked = time.perf_counter()
                    client.get("/health").raise_for_status()
                    waits.append(time.perf_counter() - asked)
                    time.sleep(0.1)
                memory.append(f"{gauge(client, 'process_resident_memory_bytes') / 1e6:.0f}")
        print(
            dict(Counter(each.result() for each in outcomes)),
            f"in {time.perf_counter() - began:.0f} s",
        )
        print(f"Still queued: {gauge(client, 'la_jax_queued_requests'):.0f}")
        print(f"MB after each tenth: {', '.join(memory)}")
        print(f"/health: median {1000 * median(waits):.0f} ms, longest {1000 * max(waits):.0f} ms")


def overhead(model: str, image: Path, rounds: int) -> None:
    locator, data, classes = Locator.load(model), image.read_bytes(), ["cat", "remote"]
    seconds: dict[str, list[float]] = {"ask": [], "first": [], "second": []}
    with server("--model", model) as client:
        for number in range(rounds + 1):  # the first warms up
            text = body(data + b"%d" % number, classes)
            for name, times in seconds.items():
                began = time.perf_counter()
                if name == "ask":
                    locator.ask(data, prompts.detect(classes))
                else:
                    client.post("/v1/detect", content=text).raise_for_status()
                times += [time.perf_counter() - began] * bool(number)
    ask, first, second = map(median, seconds.values())
    print(f"ask {ask:.2f} s; a request {first:.2f} s ({first / ask:.3f} of it)")
    print(f"a second question {second:.2f} s ({second / first:.3f} of the first)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--model", help="the stand-in: time one request instead")
    parser.add_argument("--image", type=Path, help="of 448x448, for --model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.model:
        overhead(args.model, args.image or demo.SCENES / "05.png", args.rounds)
    else:
        load(args.requests, args.clients)


if __name__ == "__main__":
    main()
