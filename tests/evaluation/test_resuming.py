"""A run's folder under interruption and misuse, and how processes find their places."""

import contextlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from la_jax import demo
from la_jax.errors import DatasetError, OptionError, OutputError
from la_jax.evaluate import main
from la_jax.evaluation import Processes, Run, evaluate, read_dataset, score
from la_jax.evaluation.folder import EvaluationFolder
from tests.evaluation.helpers import Scripted, refusal, write_json
from tests.support import ROOT, read_jsonl

DATASET = read_dataset("demo")
GROUPS = 2  # of classes, for each image


def model():
    return Scripted(lambda text: f"<ref>red square</ref><box><0><0><{len(text)}><500></box>")


def answers(folder):
    return [line | {"seconds": 0} for line in read_jsonl(folder / "predictions.jsonl")]


@pytest.fixture
def begun(tmp_path):
    evaluate(model(), DATASET, tmp_path / "run", limit=6)
    return tmp_path / "run"


def test_a_file_cut_anywhere_resumes_with_only_the_rest(begun):
    path, expected = begun / "predictions.jsonl", answers(begun)
    whole = path.read_bytes()
    first = whole.index(b"\n")
    for cut in (0, 1, first, first + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        path.write_bytes(whole[:cut])
        second = model()
        evaluate(second, DATASET, begun, limit=6)
        assert len(second.asked) == GROUPS * (6 - whole[:cut].count(b"\n"))
        assert answers(begun) == expected


def test_a_damaged_line_is_asked_again(begun, caplog):
    path, expected = begun / "predictions.jsonl", answers(begun)
    path.write_bytes(b"\0" * 20 + path.read_bytes()[20:])
    evaluate(model(), DATASET, begun, limit=6)
    assert answers(begun) == expected and "Line 1 " in caplog.text


def test_the_limit_may_change(begun):
    second = model()
    assert evaluate(second, DATASET, begun, limit=2).metrics["counts"]["pictures"] == 2
    evaluate(second, DATASET, begun, limit=8)
    assert len(second.asked) == GROUPS * 2


def test_a_mended_image_is_tried_again_and_a_swapped_one_refused(tmp_path):
    images = shutil.copytree(demo.SCENES, tmp_path / "images")
    dataset = replace(DATASET, images=images).first(3)
    (images / "01.png").unlink()
    assert len(evaluate(model(), dataset, tmp_path).metrics["failed"]) == 1
    shutil.copy(demo.SCENES / "01.png", images)
    assert evaluate(model(), dataset, tmp_path).metrics["failed"] == []
    shutil.copy(demo.SCENES / "09.png", images / "00.png")
    with pytest.raises(OutputError, match=r"other images \(00.png\)"):
        evaluate(model(), dataset, tmp_path)


def test_nothing_else_is_mixed_in(begun, tmp_path, capsys):
    before = {path: path.read_bytes() for path in begun.iterdir()}
    flags = "--model", "missing", "--annotations", "demo", "--output", begun
    assert "mode hybrid, not slow" in refusal(capsys, *flags, "--mode", "slow")
    assert "ask_for all, not present" in refusal(capsys, *flags, "--ask-for", "present")
    with pytest.raises(OutputError, match="another dataset"):
        evaluate(model(), DATASET.first(20), begun)
    other = model()
    other.files = other.files[1:]
    with pytest.raises(OutputError, match="another model"):
        evaluate(other, DATASET, begun)
    other = model()
    other.config = other.config.with_backend("bfloat16")
    with pytest.raises(OutputError, match="arithmetic"):
        evaluate(other, DATASET, begun)
    with pytest.raises(OutputError, match="a model's answers"):
        score(write_json(tmp_path / "results.json", []), DATASET, begun)
    assert {path: path.read_bytes() for path in begun.iterdir()} == before


def test_lines_of_another_run_are_refused(begun, tmp_path):
    evaluate(model(), DATASET, tmp_path / "other", limit=1, seed=1)
    shutil.copy(tmp_path / "other/predictions.jsonl", begun / "predictions.part1.jsonl")
    with pytest.raises(OutputError, match="another model, dataset or setting"):
        evaluate(model(), DATASET, begun)


def test_a_newer_format_is_refused(begun):
    write_json(begun / "run.json", json.loads((begun / "run.json").read_text()) | {"version": 2})
    with pytest.raises(DatasetError, match="upgrade la_jax"):
        evaluate(model(), DATASET, begun)


def test_one_command_at_a_time(begun):
    with EvaluationFolder(begun).journal(None), pytest.raises(OutputError, match="Another command"):
        evaluate(model(), DATASET, begun)


def test_a_full_disk_loses_nothing(begun, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run, first = Run(DATASET, tmp_path / "full", limit=6), model()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(OutputError, match=r"Cannot write .*predictions\.jsonl"):
            run.answer(first)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    second = model()
    evaluate(second, DATASET, tmp_path / "full", limit=6)
    assert 0 < len(second.asked) < GROUPS * 6 and answers(tmp_path / "full") == answers(begun)


def test_a_run_resumes_with_another_number_of_processes(begun, tmp_path):
    def work(index, count):
        run, own = Run(DATASET, tmp_path / "shared", limit=6), model()
        run.answer(own, processes=Processes(index, count, "127.0.0.1:1"))
        return run, [index for _, _, index in own.asked]

    run, asked = work(1, 3)
    with pytest.raises(DatasetError, match="4 samples have no answer"):
        run.finish()
    asked += work(1, 2)[1] + work(0, 2)[1]
    run.finish()
    alone = model()
    evaluate(alone, DATASET, limit=6)
    assert sorted(asked) == sorted(index for _, _, index in alone.asked)
    assert answers(tmp_path / "shared") == answers(begun)
    assert not list((tmp_path / "shared").glob("*part*"))


SLURM = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}
SLURM |= {"SLURM_STEP_NODELIST": "gpu[07-09,12],big1"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1"}.items()
}


@pytest.mark.parametrize(
    ("environ", "host", "gpu"),
    [
        (SLURM, "gpu07", 1),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_NUM_NODES": "1"}, "127.0.0.1", None),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1", 1),
        (OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "15.0;tcp://192.0.2.1,192.0.2.2:34"}, "192.0.2.1", 1),
        (SLURM | OPEN_MPI | {"SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "a1,a2"}, "a1", 1),
        ({"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}, "127.0.0.1", None),
    ],
)
def test_launchers_are_read_from_the_environment(environ, host, gpu):
    found = Processes.detect("run", environ=environ)
    assert (found.index, found.count, found.gpus) == (3, 4, gpu and (gpu,))
    assert found.coordinator.rpartition(":")[0] == host


def test_a_batch_script_without_srun_is_one_process():
    assert Processes.detect("run", environ={"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).count == 1


def test_mpi_on_several_machines_may_need_a_coordinator():
    with pytest.raises(OptionError, match="--coordinator"):
        Processes.detect("run", environ=OPEN_MPI)
    assert Processes.detect("run", "head:61000", OPEN_MPI).coordinator == "head:61000"


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        ([], "--annotations and --output"),
        (["--predictions", "a"], "--output"),
        (["--annotations", "a", "--output", "b", "--process-id", "0"], "--num-processes"),
    ],
)
def test_usage(flags, missing, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert f"give {missing}." in capsys.readouterr().err


def test_scoring_and_importing_training_need_no_jax(tmp_path):
    script = "import sys, la_jax.training, la_jax.evaluate as e; "
    script += "sys.exit(e.main() or 'jax' in sys.modules)"
    flags = "--annotations", "demo", "--predictions", write_json(tmp_path / "none.json", [])
    arguments = [sys.executable, "-c", script, *flags, "--output", tmp_path / "run"]
    subprocess.run(arguments, check=True, cwd=ROOT, capture_output=True)


@pytest.mark.parametrize("name", ["results.json", "metrics.json", "report.html", "run.json"])
def test_a_strangers_file_is_never_destroyed(tmp_path, name):
    (tmp_path / name).write_text('["theirs"]')
    with contextlib.suppress(DatasetError, OutputError):
        evaluate(model(), DATASET, tmp_path, limit=1)
    assert '["theirs"]' in [file.read_text() for file in tmp_path.glob(f"{name}*")]


def test_a_repeated_run_makes_no_backups(begun):
    evaluate(model(), DATASET, begun, limit=7)
    assert not list(begun.glob("*.bak*"))
