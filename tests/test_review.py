"""The benchmark suite: a quick run from bare data, and the recorded results against the review's tables."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from benchmarks import document
from benchmarks.review import crafting, fits, tables
from benchmarks.review.__main__ import main
from benchmarks.review.datasets import ensure_data
from benchmarks.review.rows import DATASETS, rows_of, table_number
from calibrate.attacks.catalogue import attack_named
from calibrate.demo import digits
from guard import OptionError
from guard.detectors.registry import BUILT_IN

CELL = ["table", "threat", "dataset", "attack", "detector"]


def test_a_quick_run_trains_measures_and_resumes(tmp_path, monkeypatch):
    x, y = digits()
    x = np.rint(255 * x).astype(np.uint8)
    np.savez(tmp_path / "mnist.npz", x_train=x[:900], y_train=y[:900], x_test=x[900:], y_test=y[900:])
    main(tmp_path, quick=True)
    found = pd.read_csv(tmp_path / "results/detection.csv")
    assert found.groupby("protocol").size().to_dict() == {"deployed": 4 * 3 * 3, "paper": 3 * 3}
    assert (found["dr_low"] <= found["dr"]).all() and (found["dr"] <= found["dr_high"]).all()
    assert found.query("budget == 10")["fpr"].between(3, 20).all()
    assert found.query("detector == 'FS'")["auroc"].mean() > 0.6
    assert (tmp_path / "results/grad-cam-mnist.png").stat().st_size > 20_000

    monkeypatch.delattr(crafting, "attack")
    monkeypatch.delattr(fits, "calibrate_each")
    main(tmp_path, attacks="st", detectors="FS", stages="deployed", quick=True)
    again = pd.read_csv(tmp_path / "results/detection.csv")
    key = ["protocol", "budget", *CELL]
    pd.testing.assert_frame_equal(*(each.sort_values(key, ignore_index=True) for each in (found, again)))


def test_a_misspelt_selection_is_refused_before_any_work(tmp_path):
    with pytest.raises(OptionError, match="Did you mean 'cifar10'"):
        main(tmp_path, datasets="cifar")


def test_svhn_comes_from_its_official_files(tmp_path):
    with pytest.raises(SystemExit, match=r"put train_32x32\.mat"):
        ensure_data(tmp_path, "svhn")
    x = np.random.default_rng(0).integers(256, size=(32, 32, 3, 4), dtype=np.uint8)
    for split in ("train", "test"):
        savemat(tmp_path / f"{split}_32x32.mat", {"X": x, "y": np.array([[10], [1], [9], [2]], np.uint8)})
    ensure_data(tmp_path, "svhn")
    stored = np.load(tmp_path / "svhn.npz")
    assert stored["y_test"].tolist() == [0, 1, 9, 2] and np.array_equal(stored["x_train"][2], x[..., 2])


def test_the_rows_are_the_reviews():
    rows = [(table_number(name, row.threat), row) for name in DATASETS for row in rows_of(name)]
    published = tables.published("tables").query("attack != 'average'")[["table", "attack"]].drop_duplicates()
    assert sorted((number, row.name) for number, row in rows) == sorted(published.itertuples(index=False, name=None))
    assert all(attack_named(row.spec, "image") for _, row in rows)


@pytest.mark.parametrize("protocol", ["paper", "deployed"])
def test_every_published_cell_has_a_measured_one(protocol):
    found = tables.ours("detection").query("protocol == @protocol and n > 0").dropna(subset=["dr", "fpr", "auroc"])
    assert tables.published("tables")[CELL].merge(found, how="left")["n"].notna().all()


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_the_leaderboard_has_every_detector(dataset):
    names = tables.standings(dataset).dropna(subset=["at 5%", "ratio_64"])["detector"]
    assert set(BUILT_IN) <= {re.sub(r"\W", "_", name.lower()) for name in names}


def test_the_docs_show_the_recorded_results(tmp_path):
    shutil.copytree(document.DOCS, tmp_path / "docs")
    document.write_tables(tmp_path / "docs")
    assert [
        page.name
        for page in document.DOCS.glob("*.md")
        if page.read_text() != (tmp_path / "docs" / page.name).read_text()
    ] == []
