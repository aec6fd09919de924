"""Path patterns such as `scans/{patient}/{case}_t1.nii.gz`. They match the end of a path, case-insensitively."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnunet_meta.data.source import case_name
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.formats import ImageFormat, split_format
from nnunet_meta.io.reader import is_dicom_file, may_be_dicom
from nnunet_meta.io.source_tree import SourceDirectory, SourceFile, SourceTree

type Fields = dict[str, str]

MAX_WILDCARD_COUNT = 8


class PathPattern:
    """A pattern without a suffix matches every format, and the directory of a DICOM series."""

    def __init__(self, text: str) -> None:
        self.text = text
        path = unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./").strip("/")
        stem, self.format = split_format(path.removesuffix(".*"))
        self.matches_directories = stem == path
        tokens = re.split(r"(\{[A-Za-z]\w*\}|\*)", stem, flags=re.A)
        literals = "".join(tokens[::2])
        self.fields: list[str] = []
        self.literal_length = len(literals)
        if re.search("[{}]", literals) or len(tokens) // 2 > MAX_WILDCARD_COUNT:
            raise UserError(f"Invalid pattern '{text}'. Use up to {MAX_WILDCARD_COUNT} wildcards: * or {{field}}.")
        regex = f"(?:^|/){''.join(map(self._translate_token, tokens))}$"
        self._greedy, self._lazy = re.compile(regex, re.I), re.compile(regex.replace("[^/]+", "[^/]+?"), re.I)

    def _translate_token(self, token: str) -> str:
        if token == "*":
            return "[^/]*"
        if not token.startswith("{"):
            return re.escape(token)
        if (name := token[1:-1].lower()) in self.fields:
            return f"(?P={name})"
        self.fields.append(name)
        return f"(?P<{name}>[^/]+)"

    def match(self, parts: Sequence[str], image_format: ImageFormat | None) -> Fields | None:
        """`parts` excludes the suffix, and `image_format` is None for a directory."""
        is_compatible = self.format in (None, image_format) if image_format else self.matches_directories
        path = unicodedata.normalize("NFC", "/".join(parts))
        if not (match := is_compatible and self._greedy.search(path)):
            return None
        # If {patient} captured a part of the case name, one patient could be on both sides of a split.
        if "patient" in self.fields and (lazy := self._lazy.search(path)) and lazy["patient"] != match["patient"]:
            raise UserError(
                f"'{self.text}' is ambiguous: the patient of {path} is '{match['patient']}' or '{lazy['patient']}'. "
                "Add literal text to the pattern, or use only {case} with --groups."
            )
        return match.groupdict()


@dataclass
class MatchedCase:
    name: str
    fields: Fields = field(default_factory=dict)
    files: defaultdict[PathPattern, list[SourceFile]] = field(default_factory=lambda: defaultdict(list))


def match_cases(
    tree: SourceTree, images: Sequence[PathPattern], masks: PathPattern | None
) -> tuple[list[MatchedCase], list[SourceFile]]:
    """The cases, keyed by the fields that all patterns share, and the images that match no pattern."""
    patterns = [*images, *filter(None, [masks])]
    key_fields = [name for name in patterns[0].fields if all(name in pattern.fields for pattern in patterns)]
    if not key_fields:
        raise UserError("The patterns share no field that identifies a case. Add {case} to each.")
    cases: dict[tuple[str, ...], MatchedCase] = {}

    def assign_files(parts: Sequence[str], image_format: ImageFormat | None, files: list[SourceFile]) -> bool:
        matches = [(pattern, fields) for pattern in patterns if (fields := pattern.match(parts, image_format))]
        # '{case}.png' also matches 'a_mask.png', so the most specific pattern takes precedence.
        matches.sort(key=lambda match: (match[0].literal_length, match[0].format is not None), reverse=True)
        if not matches or not files:
            return False
        pattern, fields = matches[0]
        for other, _ in matches[1:2]:
            if (other.literal_length, other.format) == (pattern.literal_length, pattern.format):
                raise UserError(f"{files[0]} matches both '{pattern.text}' and '{other.text}'. Make one more specific.")
        key = [fields[name] for name in key_fields]
        case = cases.setdefault(tuple(map(str.casefold, key)), MatchedCase(case_name("_".join(key))))
        case.fields |= fields
        case.files[pattern] += files
        return True

    def assign_series(directory: SourceDirectory, files: list[SourceFile]) -> bool:
        """An export's nested directories belong to the nearest matching one, unless that has slices of its own."""
        has_named_files = any(is_named_by(pattern, file) for file in files for pattern in images)
        for parts in (directory.parts[:length] for length in range(len(directory.parts), 0, -1)):
            if parts != directory.parts and (parts in series_directories or has_named_files):
                break
            if any(pattern.match(parts, None) for pattern in patterns):
                slices = list(filter(is_dicom_file, files))
                series_directories.update([directory.parts] if slices and parts == directory.parts else [])
                return assign_files(parts, None, slices)
        return False

    def is_named_by(pattern: PathPattern | None, file: SourceFile) -> bool:
        stem, image_format = split_format(file.name)
        return bool(pattern and pattern.match((*file.directory.parts, stem), image_format))

    unmatched, series_directories = [], set[tuple[str, ...]]()
    for directory in tree.iterate_directories():
        files = directory.list_files()
        candidates = [file for file in files if may_be_dicom(file) and not is_named_by(masks, file)]
        slices = set(candidates if candidates and assign_series(directory, candidates) else ())
        for file in (file for file in files if file not in slices):
            stem, image_format = split_format(file.name)
            if image_format is None:
                # Scanners also write files without a suffix.
                if any(is_named_by(pattern, file) for pattern in patterns) and is_dicom_file(file):
                    assign_files((*directory.parts, stem), None, [file])
            elif not assign_files((*directory.parts, stem), image_format, [file]):
                unmatched.append(file)
    return sorted(cases.values(), key=lambda case: case.name), unmatched
