"""A program written against a release keeps working: its names, arguments and flags remain."""

import dataclasses
import inspect
import json
import re
from functools import cache
from pkgutil import resolve_name

import pytest

from la_jax.__main__ import main
from tests.support import DATA

RELEASES = sorted((DATA / "released").glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD

# A default that was replaced on purpose. The released value can still be given by name.
REPLACED_DEFAULTS = {
    ("pooling", "'consensus'"): "'replicated'",
    ("learning_rate", "2e-05"): "None",
    ("classes_per_query", "10"): "None",
}


@cache
def surface(release):
    return json.loads(release.read_text("utf-8"))


def exists(name):
    owner, _, attribute = name.rpartition(".")
    owner = resolve_name(owner)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return hasattr(owner, attribute) or attribute in [field.name for field in fields]


def breaks(function, released):
    """How a call that the released parameters allowed could now fail or change its meaning."""
    now = inspect.signature(function).parameters
    for place, (name, kind, default) in enumerate(released):
        default = REPLACED_DEFAULTS.get((name, default), default)
        if name not in now or now[name].kind.name != kind:
            yield f"{name} is no longer {kind}"
        elif kind == "POSITIONAL_OR_KEYWORD" and list(now).index(name) != place:
            yield f"{name} has moved"
        elif default != "required" and now[name].default is inspect.Parameter.empty:
            yield f"{name} has lost its default"
        elif default not in ("required", "other", repr(now[name].default)):
            yield f"the default of {name} was {default}"
    for name in now.keys() - {name for name, *_ in released}:
        if now[name].default is inspect.Parameter.empty and now[name].kind not in VARIADIC:
            yield f"{name} is new and required"


@each_release
def test_every_name_remains(release):
    names = [name for name in surface(release) if name.startswith("la_jax.")]
    assert len(names) > 200
    assert [name for name in names if not exists(name)] == []


@each_release
def test_every_function_takes_the_same_arguments(release):
    found = {
        name: list(breaks(resolve_name(name), parameters))
        for name, parameters in surface(release).items()
        if parameters
    }
    assert {name: problems for name, problems in found.items() if problems} == {}


@pytest.mark.parametrize(
    "changed",
    [lambda a: 0, lambda b=1, a=0: 0, lambda a, b: 0, lambda a, b=2: 0, lambda a, *, b=1: 0],
)
def test_a_changed_signature_would_be_noticed(changed):
    released = [["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]]
    assert list(breaks(changed, released))
    assert not list(breaks(lambda a, b=1, *, c=None: 0, released))


@each_release
@pytest.mark.parametrize("command", ["detect", "evaluate", "finetune", "convert"])
def test_every_flag_remains(release, command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    listed = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    released = {name.split()[1] for name in surface(release) if name.startswith(f"{command} ")}
    assert released and released <= listed
