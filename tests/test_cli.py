import json
import os
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

from calibrate.cli import main
from tests.helpers import copy_of, python


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["guard", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert exit.value.code == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def test_help_imports_no_framework():
    script = (
        "import sys, atexit; atexit.register(lambda: print({'tensorflow', 'keras', 'art'} & set(sys.modules)));"
        "sys.argv = ['guard', '--help']; from calibrate.cli import main; main()"
    )
    printed = python("-c", script)
    assert "calibrate" in printed and printed.endswith("set()\n")


def test_calibrate_then_inspect_and_check(cli, files, tmp_path, attacked):
    output = tmp_path / "new.joblib"
    printed = cli("calibrate", files.model, files.clean, "-o", output, "--fpr", "0.05", "--detectors", "fs")
    for expected in (
        "expect 5% of clean inputs",
        "95% interval",
        "deepfool",
        "Latency at batch 64",
        "held-out attacks",
    ):
        assert expected in printed
    found = cli("inspect", output, "--model", files.model, "--json")
    assert found["fits_model"] and list(found["detectors"]) == ["fs"] and found["inputs"][0]["pixels"] == "0-1"
    assert cli("check", files.model, output, files.attacked, "--json")["count"] == len(attacked.y)


def test_compare_tells_attacked_from_clean(cli, files):
    arguments = ("compare", files.model, files.guard)
    assert "differ from the calibration data" in cli(*arguments, files.attacked)
    found = cli(*arguments, files.fresh, "--reference", files.clean, "--json")
    assert not found["differs"] and [test["view"] for test in found["tests"]] == ["suspicion", "inputs", "last layer"]
    assert "800 are in the calibration data" in cli(*arguments, files.clean, status=2)


def test_a_failed_calibration_keeps_the_old_file(cli, files, tmp_path):
    output = tmp_path / "guard.joblib"
    output.write_bytes(b"old")
    error = cli(
        "calibrate", files.model, files.clean, "-o", output, "--detectors", "dnr", "--min-detection", "1", status=2
    )
    assert "below --min-detection 1" in error
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_attack_then_evaluate(cli, files, tmp_path):
    made = cli("attack", files.model, files.fresh, "--attack", "fgsm:eps=0.2", "-o", tmp_path / "a.npz", "--json")
    assert made["successful"] == len(np.load(tmp_path / "a.npz")["x"]) > 200
    arguments = ("evaluate", files.model, files.guard, files.fresh, "--attacked", tmp_path / "a.npz", "--limit", "20")
    (row,) = cli(*arguments, "--json")["detection"]
    assert row["count"] == made["successful"] and row["rate"] > 0.9
    assert "False alarms on 397 clean inputs" in cli(*arguments)


def test_check_names_files_as_text_and_gives_valid_json_for_nan(cli, files, tmp_path, accepted):
    Image.fromarray(np.rint(accepted[0, ..., 0] * 255).astype(np.uint8)).save(tmp_path / "[red]\x1b[2J.png")
    assert "[red]\\x1b[2J.png\taccepted" in cli("check", files.model, files.guard, tmp_path)
    np.save(tmp_path / "x.npy", accepted[:1] * np.nan)
    (row,) = cli("check", files.model, files.guard, tmp_path / "x.npy", "--json")["verdicts"]
    assert (row["reason"], row["label"], row["scores"]) == ("invalid", -1, {"fusion": None})


def test_errors_exit_2_with_the_cause(cli, files, model, tmp_path):
    (tmp_path / "broken.keras").write_text("junk")
    other = copy_of(model)
    other.set_weights([weight * 2 for weight in other.get_weights()])
    other.save(tmp_path / "other.keras")
    for arguments, cause in [
        (("inspect", files.guard, "--model", tmp_path / "other.keras"), "other weights"),
        (("inspect", files.clean), "not a"),
        (("check", tmp_path / "broken.keras", files.guard, files.fresh), "damaged"),
        (("check", files.model, files.guard, tmp_path / "absent.npz"), "does not exist"),
        (("calibrate", files.model, files.clean, "-o", files.model), "one of this command's inputs"),
        (("calibrate", files.model, files.clean, "-o", tmp_path / "no" / "file"), "folder that exists"),
        (("evaluate", files.model, files.guard, files.fresh, "--attacks", "pdg"), "Did you mean 'pgd'"),
    ]:
        error = cli(*arguments, status=2)
        assert cause in error and "Traceback" not in error


def test_catalogues(cli):
    assert {row["name"]: row["options"] for row in cli("detectors", "--json")}["lid"]["k"] == 20
    assert "hopskipjump" in cli("attacks")


def test_custom_layers_need_an_explicit_import_and_lambdas_stay_refused(cli, model, files, tmp_path):
    source = "import keras\nprint('noise')\nclass Halve(keras.Layer):\n    def call(self, x):\n        return x / 2\n"
    (tmp_path / "my_layers.py").write_text(source)
    scope = {"__name__": "elsewhere"}
    exec(source.replace("print('noise')", ""), scope)
    for name, layer in (("custom", scope["Halve"]()), ("lambda", keras.layers.Lambda(lambda x: x / 2))):
        keras.Sequential([keras.Input((16, 16, 1)), layer, copy_of(model)]).save(tmp_path / f"{name}.keras")
    tail = (files.fresh, "-o", tmp_path / "a.npz", "--attack", "fgsm:eps=0.3", "--json")
    assert "uses Halve, which Keras does not know. Pass --import" in cli(
        "attack", tmp_path / "custom.keras", *tail, status=2
    )
    assert cli("attack", tmp_path / "custom.keras", *tail, "--import", tmp_path / "my_layers.py")["successful"]
    assert "Lambda layer" in cli("attack", tmp_path / "lambda.keras", *tail, status=2)


def test_the_page_opens_in_a_browser_and_names_stay_text(cli, files, tmp_path):
    model = tmp_path / "<b id=forged>.keras"
    shutil.copy(files.model, model)
    cli(
        "evaluate",
        model,
        files.guard,
        files.fresh,
        "--attacks",
        "fgsm:eps=0.1",
        "--limit",
        "40",
        "--html",
        tmp_path / "p.html",
    )
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    page = subprocess.run(
        [browser, *flags, (tmp_path / "p.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert page.count("<polyline") == 4 and "<img" in page and "<td>fgsm:eps=0.1</td>" in page
    assert 'id="forged"' not in page and "&lt;b id=forged&gt;" in page and "https:" not in page
