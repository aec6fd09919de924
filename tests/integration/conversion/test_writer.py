import errno
import re
import shutil
import signal
import struct
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.convert import convert
from nnunet_meta.data.conversion.preview import PREVIEW_FILE, get_label_color
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.source import Case, Source
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.scan import Scan
from tests.helpers import downloads
from tests.helpers.downloads import (
    PLANE_SHAPE,
    find_mask,
    generate_mask,
    generate_noise,
    list_labeled_cases,
    read_record,
    read_splits,
    read_voxels,
    write_raster,
    write_volume,
)
from tests.helpers.support import hash_directory, run_command

KILLED_CONVERSION = """
import os, signal
from dataclasses import replace
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.data.conversion.writer import write_dataset
source = generate_phantoms(5)
write_dataset(replace(source, loaders=[*source.loaders, lambda: os.kill(os.getpid(), signal.SIGKILL)]), 1)
"""


def build_case(number, image=None, **changes):
    voxels = generate_noise(number if image is None else image, PLANE_SHAPE)
    return replace(Case(f"c{number}", f"p{number}", [Scan(voxels)], Scan(generate_mask(PLANE_SHAPE))), **changes)


def build_source(*cases):
    return Source("Phantoms", ["MRI"], {"background": 0, "lesion": 1}, [partial(replace, case) for case in cases])


def read_all_voxels(dataset):
    return {path.relative_to(dataset.raw): read_voxels(path).tobytes() for path in dataset.raw.glob("*/*.nii.gz")}


@pytest.mark.parametrize("kind", ["brats", "wmh", "lidc", "busi", "isic", "msd"])
def test_convert_ignores_letter_case_hidden_files_and_nested_archives(tmp_path, kind):
    write_download = getattr(downloads, f"write_{kind}")
    clean = convert(kind, write_download(tmp_path / "clean"), 1)
    messy = write_download(tmp_path / "Müller's 数据 [1]/extra top")
    for path in [path for path in messy.rglob("*.*") if path.is_file()]:
        stem, dot, suffix = path.name.partition(".")
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        downloads.create_parent(messy / "__MACOSX" / path.relative_to(messy)).write_bytes(b"\0\5\26\7")
        path.rename(path.with_name(stem + dot + suffix.upper()))
    inner = shutil.make_archive(tmp_path / "outer/inner", "zip", messy.parent)
    shutil.move(inner, tmp_path / "outer/INNER.ZIP")
    nested = shutil.make_archive(tmp_path / "all of it", "zip", tmp_path / "outer")
    for dataset_id, source in enumerate([messy.parent, nested], 2):
        dataset = convert(kind, source, dataset_id)
        assert read_all_voxels(dataset) == read_all_voxels(clean)
        assert read_splits(dataset) == read_splits(clean)


def test_convert_reports_all_bad_cases_or_skips_and_records_them(tmp_path, nnunet_root):
    source = downloads.write_brats(tmp_path / "brats")
    damaged, missing, mismatched = (source / f"BraTS2021_0000{n}/BraTS2021_0000{n}_t2.nii.gz" for n in (1, 2, 3))
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    missing.unlink()
    write_volume(mismatched, generate_noise(0), origin=(0, -238, 0))
    (source / "more.zip").write_bytes(b"PK")
    pattern = r"(?s)more\.zip: damaged.*00001_t2\.nii\.gz: damaged.*00002.*missing.*00003: channel 2 has origin"
    with pytest.raises(UserError, match=pattern):
        convert("brats", source, 1)
    assert not list((nnunet_root / "nnUNet_raw").iterdir())

    dataset = convert("brats", source, 1, skip_bad=True)
    assert list_labeled_cases(dataset) == [f"BraTS2021_0000{number}" for number in (4, 5, 6)]
    assert len(list(dataset.raw.glob("images*/*"))) == 12
    assert re.search(pattern, "\n".join(read_record(dataset)["skipped"]))


def test_write_dataset_removes_files_of_skipped_cases():
    def load_then_fail():
        yield build_case(7)
        raise UserError("its second half is damaged")

    volume = build_case(4, channels=[Scan(generate_noise(4))], mask=Scan(generate_mask()))
    source = build_source(
        build_case(0),
        build_case(1),
        build_case(2),
        build_case(3, name="C2"),
        volume,
        build_case(5, channels=[Scan(np.full(PLANE_SHAPE, np.nan))]),
    )
    dataset = write_dataset(replace(source, loaders=[*source.loaders, load_then_fail]), 1, skip_bad=True)
    assert sorted(path.name for path in dataset.raw.glob("*/*")) == [
        f"c{number}{suffix}.nii.gz" for number in (0, 1) for suffix in ("", "_0000")
    ]
    assert len(read_record(dataset)["skipped"]) == 5


def test_write_dataset_groups_patients_who_share_an_image():
    chain = [build_case(0), build_case(1, image=0), build_case(2, patient="p1"), build_case(3, image=2)]
    blank = [build_case(number, channels=[Scan(np.zeros(PLANE_SHAPE))]) for number in range(4, 8)]
    dataset = write_dataset(build_source(*chain, *blank), 1, test_fraction=0)
    assert read_record(dataset)["equal_images"] == [["c0", "c1"], ["c2", "c3"]]
    assert sorted(fold.val for fold in read_splits(dataset)) == [
        ["c0", "c1", "c2", "c3"],
        ["c4"],
        ["c5"],
        ["c6"],
        ["c7"],
    ]


def test_write_dataset_compares_first_nonconstant_channel():
    blank, case, other = (
        Scan(np.zeros(PLANE_SHAPE)),
        Scan(generate_noise(1, PLANE_SHAPE)),
        Scan(generate_noise(2, PLANE_SHAPE)),
    )
    cases = [build_case(n, channels=pair) for n, pair in enumerate([(blank, case), (blank, other), (case, other)])]
    dataset = write_dataset(replace(build_source(*cases), channel_names=["T1", "T2"]), 1)
    assert read_record(dataset)["equal_images"] == [["c0", "c2"]]


def test_write_dataset_moves_cases_of_official_test_patients_to_test_set():
    cases = [
        build_case(0, is_test=True),
        build_case(1, image=0),
        build_case(2, patient="p0"),
        build_case(3),
        build_case(4),
    ]
    unlabelled = build_case(5, patient="p3", mask=None)
    dataset = write_dataset(build_source(*cases, unlabelled), 1)
    assert (dataset.list_training_cases(), dataset.list_test_cases()) == (["c3", "c4"], ["c0", "c1", "c2"])
    assert "c1, c2: moved to the test cases" in read_record(dataset)["notes"][0]


def test_convert_command_writes_record_summary_and_preview_without_torch(tmp_path):
    source = downloads.write_brats(tmp_path / "brats", 2018)
    arguments = ["convert", "brats", source, "-d", 1, "--whole-tumour", "--name", "Gliomas"]
    output = run_command(sys.executable, "-X", "importtime", "-m", "nnunet_meta", *arguments)
    assert "training: 5 cases of 5 patients; HGG: 3; LGG: 2" in output
    assert "Next: nnunet-meta run -d 1 --budget 8h --no-search" in output
    assert not {line.rpartition("|")[2].strip() for line in output.splitlines()} & {"torch", "nnunetv2"}
    dataset = Dataset.find(1)
    stored = read_record(dataset)
    assert (stored["kind"], stored["source"], stored["options"]) == ("brats", str(source), {"whole_tumour": True})
    assert "Menze" in stored["reference"]
    assert str(source) not in (dataset.raw / "dataset.json").read_text()
    preview = np.asarray(Image.open(dataset.raw / PREVIEW_FILE)).astype(int)
    tiles = [tile for row in np.split(preview[:-20], 6) for tile in np.split(row, 4, axis=1)]
    assert all(np.ptp(tile, axis=-1).any() for tile in tiles)
    assert len({tile[20:].tobytes() for tile in tiles}) == 24
    assert tuple(preview[-10, 10]) == get_label_color(1)


def test_killed_conversion_leaves_no_dataset_and_next_run_cleans_up(nnunet_root):
    assert subprocess.run([sys.executable, "-c", KILLED_CONVERSION]).returncode == -signal.SIGKILL
    assert [path.name[0] for path in (nnunet_root / "nnUNet_raw").iterdir()] == ["."]
    dataset = write_dataset(build_source(build_case(0)), 1)
    assert list((nnunet_root / "nnUNet_raw").iterdir()) == [dataset.raw]


def test_convert_fails_on_full_disk_and_keeps_old_dataset(tmp_path, nnunet_root, monkeypatch):
    def raise_disk_full(*_):
        with wrap_decode_errors("a file", "an image"):
            raise OSError(errno.ENOSPC, "No space left on device")

    source = downloads.write_brats(tmp_path / "brats", cases=2)
    convert("brats", source, 1)
    before = hash_directory(nnunet_root / "nnUNet_raw")
    monkeypatch.setattr(Scan, "save", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        main(["convert", "brats", str(source), "-d", "1", "--overwrite", "--skip-bad"])
    assert hash_directory(nnunet_root / "nnUNet_raw") == before


def test_convert_never_overwrites_its_source():
    dataset = write_dataset(build_source(build_case(0)), 1)
    with pytest.raises(UserError, match="is the input"):
        convert("pairs", dataset.raw, 1, images="imagesTr/{case}_0000", masks="labelsTr/{case}", overwrite=True)
    assert find_mask(dataset, "c0").is_file()


@pytest.mark.parametrize("name", ["../../escaped.mat", "..\\escaped.mat", "{}/escaped.mat"])
def test_convert_rejects_archive_member_outside_root(tmp_path, name):
    source = downloads.write_fbts(tmp_path / "a/fbts")
    with zipfile.ZipFile(source / "more.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), "text")
    with pytest.raises(UserError, match="points outside the archive"):
        convert("fbts", source, 1)
    assert not list(tmp_path.rglob("*escaped*"))


def test_convert_rejects_oversized_images_by_header(tmp_path):
    source = tmp_path / "scans"
    write_volume(source / "a.nii", generate_noise(0))
    header = bytearray((source / "a.nii").read_bytes())
    struct.pack_into("3h", header, 42, 2000, 2000, 2000)
    (source / "a.nii").write_bytes(header)
    (source / "b.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 2000 2000 2000\nendian: little\nencoding: raw\n\n"
    )
    for name, side in (("c.png", 9000), ("d.png", 50000)):
        write_raster(source / name, generate_mask(PLANE_SHAPE))
        header = bytearray((source / name).read_bytes())
        struct.pack_into(">2I", header, 16, side, side)
        struct.pack_into(">I", header, 29, zlib.crc32(header[12:29]))
        (source / name).write_bytes(header)
    with pytest.raises(UserError) as error:
        convert("pairs", source, 1, images="{case}")
    assert str(error.value).count("over the limit") == 4


def test_write_dataset_memory_is_independent_of_case_count():
    def measure_peak_bytes(cases):
        loaders = [lambda n=n: build_case(n, channels=[Scan(np.full((512, 512), n))], mask=None) for n in range(cases)]
        tracemalloc.start()
        write_dataset(replace(build_source(), loaders=loaders), cases)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    # 180 more images hold 377 MB.
    assert measure_peak_bytes(200) - measure_peak_bytes(20) < 30e6
