"""Serve the model over HTTP, with a page to try it on.

examples:
  la-jax serve --model demo
  LA_JAX_API_KEY=... la-jax serve --host 0.0.0.0 --port 8000

It speaks its own protocol, OpenAI's, LocalAI's, X-AnyLabeling's and Label Studio's.
"""

from la_jax.runs import signals

if __name__ == "__main__":
    signals.exit_when_interrupted()  # before the slow imports

import argparse
import hashlib
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from la_jax import __version__
from la_jax.cli import flags
from la_jax.cli.console import leave, run
from la_jax.errors import LaJaxError, OptionError, install_extra
from la_jax.files.paths import public_name
from la_jax.runtime.settings import limit_threads
from la_jax.server.settings import Settings

log = logging.getLogger("la_jax")

_NEEDED = "fastapi", "uvicorn", "httpx", "prometheus_client", "python_multipart"
_LIMITS = {
    "max_queue": ("N", "requests that may wait or run"),
    "max_body": ("MB", "of a request"),
    "max_pixels": ("MILLIONS", "of an image"),
    "scene_memory": ("MB", "for recent images, whose next question then skips the vision tower"),
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    return run(lambda: _serve(args))


def _parser() -> argparse.ArgumentParser:
    parser = flags.new_parser("serve", __doc__)
    add = parser.add_argument_group("who may ask").add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", type=flags.count(0), default=8000, help="0 takes a free one (default: 8000)")
    add("--api-key", metavar="KEY", help="other users can see a flag, so prefer LA_JAX_API_KEY")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "type": str.lower}
    add("--server-name", **several, metavar="NAME", help="that a proxy or a container calls it by")
    add(
        "--image-host",
        **several,
        metavar="HOST[:PORT]",
        help="fetch images that requests name there",
    )

    add = parser.add_argument_group("Label Studio (its token: LABEL_STUDIO_API_KEY)").add_argument
    add("--label-studio-url", metavar="URL", help="for its images (default: LABEL_STUDIO_URL)")
    add(
        "--label-studio-timeout",
        type=flags.count(),
        default=Settings.label_studio_timeout,
        metavar="SECONDS",
        help="its ML_TIMEOUT_PREDICT (default: %(default)s)",
    )

    add = parser.add_argument_group("limits").add_argument
    for name, (unit, meaning) in _LIMITS.items():
        add(
            f"--{name.replace('_', '-')}",
            type=flags.count(0 if name == "scene_memory" else 1),
            default=getattr(Settings, name),
            metavar=unit,
            help=f"{meaning} (default: %(default)s)",
        )
    flags.add_model_flags(parser)
    flags.add_decoding_flags(parser, with_batch_size=False)
    return parser


def _serve(args: argparse.Namespace) -> None:
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise LaJaxError(f"The server needs more packages: {install_extra('serve')}.")
    family, address = _address(args.host, args.port)
    settings = _settings(args, is_local=ipaddress.ip_address(address[0]).is_loopback)
    if not (settings.is_local or settings.api_key):
        raise OptionError(
            f"On {args.host or 'every address'} other machines could use the model: set "
            "LA_JAX_API_KEY or give --api-key."
        )
    limit_threads(args.threads)
    from la_jax.server.app import Server

    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise OptionError(
            f"Cannot listen at {args.host}:{args.port} ({cause}): choose another."
        ) from error
    host = f"[{address[0]}]" if ":" in address[0] else address[0]
    log.info("Serving at http://%s:%d", host, listener.getsockname()[1])
    server = Server(settings, lambda: flags.load_locator(args))
    # Once it has finished its requests, uvicorn raises the signal again.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)
    if server.failure:
        raise server.failure
    if not server.app.state.service.is_ready:  # Python cannot end cleanly while JAX loads
        sys.stderr.flush()
        os._exit(0)


def _address(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    if port >= 2**16:
        raise OptionError(f"There is no port {port}: use one up to 65535.")
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise OptionError(f"--host {host} is not known: give this machine's address.") from error
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, (str(address[0]), port)


def _settings(args: argparse.Namespace, is_local: bool) -> Settings:
    url = args.label_studio_url or os.environ.get("LABEL_STUDIO_URL", "")
    if url and not url.startswith(("http://", "https://")):
        raise OptionError("Label Studio's address is no URL: start it with http:// or https://.")
    options, name = flags.decoding_options(args), public_name(args.model)
    # Label Studio asks for the version before the model has loaded, so files count by their dates.
    model = Path(args.model)
    dates = [each.stat().st_mtime_ns for each in (model, *model.glob("*")) if each.exists()]
    identity = repr([__version__, name, dates, flags.model_options(args), options])
    return Settings(
        model=name,
        version=f"{name[-40:]}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}",
        options=options,
        api_key=(args.api_key or os.environ.get("LA_JAX_API_KEY", "")).strip(),
        is_local=is_local,
        server_names=tuple(args.server_name),
        image_hosts=tuple(args.image_host),
        label_studio_url=url,
        label_studio_key=os.environ.get("LABEL_STUDIO_API_KEY", "").strip(),
        label_studio_timeout=args.label_studio_timeout,
        **{name: getattr(args, name) for name in _LIMITS},
    )


if __name__ == "__main__":
    leave(main())
