"""A task of the Medical Segmentation Decathlon."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from nnunet_meta.data.source import Case, Source
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import map_collecting_errors
from nnunet_meta.io.formats import ImageFormat, split_format
from nnunet_meta.io.reader import read_image, read_single_channel
from nnunet_meta.io.source_tree import SourceFile, SourceTree, get_unique_file
from nnunet_meta.io.table import MAX_TABLE_BYTES

type Files = list[SourceFile]


def read_source(path: Path) -> Source:
    tree, json_files = SourceTree(path), []
    directories = {name: defaultdict[str, Files](list) for name in ("imagestr", "labelstr", "imagests", "labelsts")}
    for file in tree.iterate_files():
        name, image_format = split_format(file.name)
        if file.name.lower() == "dataset.json":
            json_files.append(file)
        elif image_format is ImageFormat.NIFTI and (directory := file.directory.parts[-1].lower()) in directories:
            directories[directory][name].append(file)
    if len(contents := {file.read_bytes(MAX_TABLE_BYTES) for file in json_files}) != 1:
        raise tree.build_not_found_error("single Decathlon task", "Pass one task, with its dataset.json.")

    try:
        content = json.loads(contents.pop())
        channel_names = [name for _, name in _sort_by_number(content["modality"])]
        labels = {name if value else "background": value for value, name in _sort_by_number(content["labels"])}
        listed = [split_format(Path(entry["image"]).name)[0] for entry in content.get("training", [])]
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{json_files[0]} is not valid JSON: {error}.") from None
    except KeyError, TypeError, ValueError, AttributeError:
        raise UserError(f"{json_files[0]} lacks the Decathlon's 'modality' and 'labels', keyed by number.") from None
    if list(labels.values()) != list(range(len(content["labels"]))):
        raise UserError(f"{json_files[0]}: the labels must be numbered 0, 1, 2, ... and have distinct names.")

    load_case = partial(_load_case, json_files[0].directory.path)
    images, masks, test_images, test_masks = directories.values()
    # The union of all names, so that a case with a missing file is reported instead of dropped.
    loaders = [partial(load_case, name, images[name], masks[name]) for name in sorted({*images, *masks, *listed})]
    for name in sorted({*test_images, *test_masks}):
        loaders.append(partial(load_case, name, test_images[name], test_masks.get(name), is_test=True))
    return Source(
        name=re.sub(r"[^A-Za-z0-9]", "", str(content.get("name", ""))) or "MSD",
        channel_names=channel_names,
        labels=labels,
        loaders=loaders,
        reference=str(content.get("reference", "")).strip(),
        licence=str(content.get("licence", "")),
        problems=tree.errors,
    )


def _sort_by_number(entries: dict[str, str]) -> list[tuple[int, str]]:
    return sorted((int(number), name.strip()) for number, name in entries.items())


def _load_case(task: Path, name: str, images: Files, masks: Files | None, is_test: bool = False) -> Case:
    subpath = f"{'Ts' if is_test else 'Tr'}/{name}.nii.gz"
    steps = [
        lambda: read_image([get_unique_file(images, f"{task}/images{subpath}")]),
        lambda: [] if masks is None else [read_single_channel(get_unique_file(masks, f"{task}/labels{subpath}"))],
    ]
    channels, mask = map_collecting_errors(lambda step: step(), steps)
    return Case(name, _infer_patient(name), channels, mask[0] if mask else None, is_test=is_test)


def _infer_patient(case: str) -> str:
    # Hippocampus cases 2k-1 and 2k are the two hemispheres of one scan.
    match = re.fullmatch(r"hippocampus_(\d+)", case, re.I)
    return f"person_{(int(match[1]) + 1) // 2:03}" if match else case
