"""The official code's 270 runs."""

from tests.support import DATA, DEMO, read_jsonl

RUNS = read_jsonl(DATA / "small" / "answers.jsonl")
GUARDED = [run for run in RUNS if run["weights"] == "hf" and run["guard"]]
SETTINGS = "template", "mode", "guard", "max_new_tokens", "repetition_penalty"


def options(run):
    return {name: run[name] for name in SETTINGS if name in run}


def question(run):
    return DEMO / run["image"], run["prompt"]


def by_options(runs):
    """Groups of runs that can share a batch."""
    groups = {}
    for run in runs:
        groups.setdefault(tuple(options(run).items()), []).append(run)
    return [(dict(settings), group) for settings, group in groups.items()]


def share_kept(locator, runs):
    same = [
        locator.ask(*question(run), **options(run)).token_ids == run["token_ids"] for run in runs
    ]
    return sum(same) / len(same)
