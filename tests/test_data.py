import json

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from calibrate.checking import check_source
from calibrate.data.sources import open_source
from calibrate.data.tables import read_table, table_numbers, without_labels
from guard import DataError
from guard.loading import load_model
from guard.pixels import SCALES, decode_image
from tests.helpers import private_guard, quick

NAMES = np.array(list("abcdefghij"))


def levels(x):
    return np.rint(x * 255).astype(np.uint8)


def test_every_form_of_the_same_data_gives_the_same_calibration(model, data, tmp_path):
    x, y = data.clean.x[:240], data.clean.y[:240]
    np.savez(tmp_path / "set.npz", X=levels(x)[..., 0], y=y)
    np.save(tmp_path / "set.npy", x.astype(np.float64))

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, at):
            return x[60 * at : 60 * at + 60], y[60 * at : 60 * at + 60]

    expected = quick(model, x, y).decision.clean
    for form in [
        (x, np.eye(10)[y]),
        (x, NAMES[y]),
        (x.tolist(), y[:, None].astype(float)),
        (tmp_path / "set.npz",),
        (str(tmp_path / "set.npy"), pd.Series(y)),
        (tf.data.Dataset.from_tensor_slices((x, y)).batch(50),),
        (Batches(),),
    ]:
        np.testing.assert_allclose(quick(model, *form, pixels="0-1").decision.clean, expected, atol=1e-4)


def test_an_endless_stream_and_broken_files_are_refused(model, data, tmp_path):
    np.savez(tmp_path / "keys.npz", x_train=data.clean.x, x_test=data.clean.x)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "keys.npz").read_bytes()[:500])
    (tmp_path / "empty").mkdir()
    for source, cause in [
        (tf.data.Dataset.from_tensors(data.clean.x).repeat(), "repeats for ever"),
        (tmp_path / "keys.npz", "called x.*x_train, x_test"),
        (tmp_path / "objects.npy", "arrays of numbers"),
        (tmp_path / "cut.npz", "Cannot read"),
        (tmp_path / "empty", "holds no images"),
    ]:
        with pytest.raises(DataError, match=cause):
            quick(model, source)


@pytest.fixture
def folder(tmp_path, data):
    for row, (image, label) in enumerate(zip(levels(data.clean.x[:240, ..., 0]), data.clean.y, strict=False)):
        (tmp_path / NAMES[label]).mkdir(exist_ok=True)
        picture = Image.fromarray(image)
        variants = {
            "png": picture,
            "PNG": picture.convert("RGBA"),
            "JPG": picture.resize((40, 30)),
            "bmp": picture.convert("RGB"),
        }
        suffix, variant = list(variants.items())[row % 4]
        variant.save(tmp_path / NAMES[label] / f"{row}.{suffix}")
    for stray in ("a/notes.txt", "a/._0.png", ".DS_Store"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    return tmp_path


def test_a_folder_as_it_comes(model, folder):
    calibration = quick(model, folder, pixels="0-1")
    assert calibration.class_names == list(NAMES) and len(calibration.seen) == 240
    assert "1 files that are not images" in calibration.report["notes"][0]
    guarded = private_guard(model, calibration, mode="monitor")
    for row in check_source(guarded, open_source(folder))["verdicts"][::40]:
        assert np.isclose(guarded.check(guarded.read_image(row["input"])).p_value[0], row["p_value"], atol=0.02)


def test_a_corrupt_image_is_named(model, folder):
    victim = next((folder / "c").glob("*.png"))
    victim.write_bytes(victim.read_bytes()[:60])
    with pytest.raises(DataError, match=victim.name):
        quick(model, folder, pixels="0-1")


def test_folders_in_another_order_stop_the_run(model, folder):
    (folder / "a").rename(folder / "z")
    with pytest.raises(DataError, match="alphanumeric order"):
        quick(model, folder, pixels="0-1")


def test_sixteen_bits_and_exif_rotation(tmp_path, data):
    image = levels(data.clean.x[0, ..., 0])
    Image.fromarray(image.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(image)).save(tmp_path / "turned.png", exif=exif)
    for name in ("deep.png", "turned.png"):
        assert np.array_equal(decode_image((tmp_path / name).read_bytes(), (16, 16, 1))[..., 0], image)


@pytest.mark.parametrize(("scale", "mode"), [("-1-1", "tf"), ("imagenet", "torch"), ("caffe", "caffe")])
def test_scales_match_keras_and_are_recognised(scale, mode):
    pixels = np.random.default_rng(0).integers(256, size=(220, 8, 8, 3), dtype=np.uint8)
    x = keras.applications.imagenet_utils.preprocess_input(pixels.astype(np.float32), mode=mode)
    np.testing.assert_allclose(SCALES[scale].from_levels(pixels), x, atol=1e-4)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(8), keras.layers.Dense(3)]
    )
    field = quick(model, x).inputs.field
    assert field.pixels == scale and np.array_equal(field.to_levels(x), pixels)
    np.testing.assert_allclose(field.from_unit(pixels / np.float32(255)), x, atol=1e-3)


PLAIN = "width,height,label\n1.5,20,cat\n-0.25,3000,dog\n4,5.125,cat\n"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", ", ").replace("label", "LABEL"),
        "Export of 3 May,,\n,,\n" + PLAIN + ",,\n\n",
        "sep=;\n" + PLAIN.replace(",", ";"),
        ",width,height,label\n0,1.5,20,cat\n1,-0.25,3e3,dog\n2,4,5.125,cat\n",
        '"width","height","label",\n"1.5","20","cat",\n\n"-0.25","3000","dog",\n"4","5.125","cat",\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    frame, labels = without_labels(read_table(tmp_path / "t.csv"), None)
    assert table_numbers(frame).tolist() == [[1.5, 20], [-0.25, 3000], [4, 5.125]]
    assert labels.tolist() == ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'a,b\n1,"1,234"\n2,3\n', "Row 2, column 'b' holds '1,234'"),
        (b"a,b\n1,2\n3,4 kg\n", "Row 3, column 'b'"),
        (b"a,b\n1,2\n#DIV/0!,4\n", "Row 3, column 'a'"),
        (b"a;b\n1;52.000\n2;310\n", "decimals or thousands"),
        (b"a,a\n1,2\n", "two columns"),
        (b"a,b\n1,2\n1,2\n3,4,5\n", "no name"),
        ("a,b\n1,2\n".encode("utf-16"), "CSV UTF-8"),
        (b"\n\n", "empty"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        table_numbers(open_source(tmp_path / "t.csv").x)


def test_frames_csv_and_parquet_agree_and_columns_go_by_name(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)).round(4), columns=["age", "Income", "debt"])
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(2)])
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",")
    frame.to_parquet(tmp_path / "t.parquet")
    first, *others = (quick(model, source) for source in (frame, tmp_path / "t.csv", tmp_path / "t.parquet"))
    assert all(np.array_equal(first.decision.clean, other.decision.clean) for other in others)
    guarded = private_guard(model, first)
    shuffled = frame[["debt", "age", "Income"]].rename(columns=str.upper).assign(note="x")
    assert np.array_equal(guarded.check(shuffled).p_value, guarded.check(frame.to_numpy()).p_value)
    with pytest.raises(DataError, match="lacks debt"):
        guarded.check(frame[["age", "Income"]])


def test_a_keras_2_file_with_depthwise_convolution(tmp_path):
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.DepthwiseConv2D(3), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    model.save(tmp_path / "old.h5")
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["config"] |= {"groups": 1, "kernel_initializer": "glorot_uniform"}
        file.attrs["model_config"] = json.dumps(config)
    x = np.random.default_rng(0).random((220, 8, 8, 3), np.float32)
    loaded = private_guard(load_model(tmp_path / "old.h5"), quick(model, x), mode="monitor")
    np.testing.assert_allclose(loaded.predict(x), model.predict(x, verbose=0), atol=1e-5)
