"""scripts/gpu, as far as a CPU can show that it works."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement

from benchmarks.gpu import classifiers, engine, quantizer, worker
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts import PARTS, Part
from benchmarks.gpu.table import at_most
from tests.quantization.models import edit_tensors
from tests.support.platform import eventually
from tests.support.requirements import ROOT

# Another object than the checks' own CPU, so that a fault can be kept to it.
OTHER = torch.device("cpu")


def python_with_only(names, folder):
    """A new environment, with links to these distributions and to all that they require."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name in names:
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
        for needed in map(Requirement, distribution.requires or ()):
            is_needed = not needed.marker or needed.marker.evaluate({"extra": ""})
            # Older releases of typer do without pydantic.
            if is_needed and needed.name not in (*names, "pydantic"):
                names.append(needed.name)
    return folder / "bin" / "python"


def rows_in(output):
    return [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]


@pytest.mark.slow
def test_it_runs_where_only_torch_transformers_and_psutil_are_installed(tmp_path):
    python = python_with_only(["torch", "transformers", "psutil"], tmp_path / "bare")
    (tmp_path / "models").mkdir()
    ended = subprocess.run(
        [ROOT / "scripts" / "gpu", "--small", "--folder", "models"],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "PYTHON": python, "DEVICE": "cpu", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )

    assert ended.returncode == 0, ended.stderr
    rows = rows_in(ended.stdout)
    assert {part for part, *_ in rows} == {part.name for part in PARTS}
    left_out = [found for _, _, found, _, outcome in rows if outcome == "not run"]
    assert left_out == ["needs compressed_tensors", "needs pydantic, scipy, sqlalchemy"]
    assert "18 passed, 0 failed" in ended.stdout
    assert not any((tmp_path / "models").iterdir())


@pytest.mark.slow
def test_a_part_that_is_late_or_raises_fails_alone(tmp_path, capsys):
    parts = [Part("late", "bench.describe", 0), PARTS[0], Part("broken", "table.at_most", 120)]

    assert main(["--device", "cpu", "--folder", str(tmp_path)], parts) == 1

    late, *others, broken = rows_in(capsys.readouterr().out)
    assert (late[2], late[4]) == ("it ran out of time", "failed")
    assert (broken[2][:9], broken[4]) == ("TypeError", "failed")
    assert [what for _, what, *_ in others] == ["device", "software", "folder"]


def test_the_budgets_come_to_under_ten_minutes():
    assert sum(part.seconds for part in PARTS) <= 570


def test_a_result_that_is_not_a_number_fails():
    assert at_most("a gap", float("nan"), 1).outcome == "failed"


def add_noise(tensors):
    for tensor in tensors:
        if tensor.is_floating_point():
            tensor.data *= 1 + 0.3 * torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    """A device on which weights come out wrong."""

    def spoil(owner, name, fault):
        real = getattr(owner, name)

        def spoiled(*arguments, **options):
            result = real(*arguments, **options)
            if any(argument is OTHER for argument in arguments):
                fault(result, *arguments)
            return result

        monkeypatch.setattr(owner, name, spoiled)

    spoil(
        quantizer,
        "quantize_folder",
        lambda _, __, out, *___: edit_tensors(out, lambda t: add_noise(t.values())),
    )
    spoil(engine.loading, "load_model", lambda model, *_: add_noise(model.parameters()))
    spoil(classifiers, "train", lambda _, model, *__: add_noise(model.parameters()))
    spoil(classifiers, "_load", lambda judge, *_: add_noise(judge._reader._model.parameters()))
    return Bench(OTHER, tmp_path, is_small=True, deadline=0)


@pytest.mark.parametrize(
    "part",
    [part for part in PARTS if ".check" in part.function and part.arguments in ((), ("s0",))],
    ids=lambda part: part.function,
)
def test_a_check_fails_on_a_device_that_computes_wrongly(part, faulty):
    assert any(row.outcome == "failed" for row in worker.rows_of(part, faulty))


def test_what_does_not_fit_is_labelled_as_extrapolated_and_held_to_its_target(tmp_path, monkeypatch):
    monkeypatch.setattr(Bench, "has_targets", True)
    monkeypatch.setattr(Bench, "free_bytes", 0)
    monkeypatch.setattr(quantizer, "TARGET_SECONDS", {"s0": 0, "q4": 283})
    bench = Bench(OTHER, tmp_path, is_small=True, deadline=float("inf"))

    s0, *_ = quantizer.time_8_bits(bench)
    q4, whole = quantizer.time_4_bits(bench)

    assert ("extrapolated" in s0.what, s0.outcome) == (True, "failed")
    assert ("extrapolated" in q4.what, q4.bound) == (True, "283 s")
    assert (whole.found, whole.outcome) == ("too little room is left", "not run")


def test_a_run_that_is_stopped_leaves_no_model_and_no_process(tmp_path):
    command = [ROOT / "scripts" / "gpu", "--small", "--folder", tmp_path]
    with subprocess.Popen(command, env=os.environ | {"PYTHON": sys.executable, "DEVICE": "cpu"}) as script:
        eventually(lambda: any(tmp_path.iterdir()), 30)
        (child,) = psutil.Process(script.pid).children()
        script.terminate()
    assert (script.returncode, child.is_running()) == (128 + signal.SIGTERM, False)
    assert not any(tmp_path.iterdir())


@pytest.mark.gpu
def test_cuda_gives_what_the_cpu_gives(tmp_path):
    checks = [part for part in PARTS if ".time" not in part.function]
    assert main(["--folder", str(tmp_path)], checks) == 0
