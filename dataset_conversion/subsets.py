"""Infers a source's training, validation and test subsets from directory names."""

import re
from collections.abc import Mapping
from itertools import takewhile

TRAINING, TEST = "training", "test"
_SUBSETS_BY_WORD = {
    **dict.fromkeys(("train", "training"), TRAINING),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), TEST),
}


def infer_subsets[Key](paths: Mapping[Key, tuple[str, ...]]) -> dict[Key, str]:
    """The innermost directory that names a subset decides. The prefix that all paths share is ignored."""
    prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths.values(), strict=False))))
    subsets = {key: _parse_subset(parts[prefix_length:]) for key, parts in paths.items()}
    return subsets if len(set(subsets.values())) > 1 else dict.fromkeys(subsets, "")


def _parse_subset(parts: tuple[str, ...]) -> str:
    words = [word.lower() for part in parts for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)]
    return next((_SUBSETS_BY_WORD[word] for word in reversed(words) if word in _SUBSETS_BY_WORD), "")
