"""The workflow of `fuse learn`: validate the members, fit a rule, and store it."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.data.patients import has_named_patients
from nnunet_meta.ensemble.fitting import RuleFitter
from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.options import FitEvidence, LearningOptions, LearningResult
from nnunet_meta.ensemble.serialization import StoredEnsemble
from nnunet_meta.evaluation.discovery import DatasetContext, PredictionSet, require_masks
from nnunet_meta.evaluation.significance import has_gain
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.signatures import has_json_keys
from nnunet_meta.samplers import create_sampler
from nnunet_meta.utils.filesystem import write_json


def learn_ensemble(options: LearningOptions) -> LearningResult:
    keys = ("format", "members", "thresholds")
    guard = OutputGuard("fuse learn", [options.groups], options.overwrite, lambda path: has_json_keys(path, *keys))
    guard.check_file(options.output)
    # Rejects an unknown sampler before any training.
    create_sampler(options.sampler)
    directories, folds = options.inputs, options.folds
    if options.best:
        # Only training needs torch.
        from nnunet_meta.ensemble.top_k import train_top_candidates

        directories, folds = train_top_candidates(options.best, options)
    members = EnsembleMembers.from_directories(directories, folds)
    context = DatasetContext.discover(options.dataset, options.reference, members.predictions)
    references = _find_references(members, context, options.reference)
    patients = context.resolve_patients(members.cases, options.groups)

    fit = RuleFitter(members, references, patients, options.sampler, options.trials, options.seed).fit()
    evidence = FitEvidence(
        keeps_equal_weights=not has_gain(fit.held_out),
        held_out=fit.held_out.model_dump(mode="json"),
        knows_patients=has_named_patients(patients),
        member_dice=fit.member_dice,
        sampler=options.sampler,
        trials=options.trials,
        seed=options.seed,
    )
    rule = members.build_equal_rule() if evidence["keeps_equal_weights"] else fit.rule
    content = StoredEnsemble.from_rule(rule, members, dict(evidence)).model_dump(mode="json")
    write_json(options.output, content)
    commands = _build_next_commands(members.predictions, options.output)
    return cast(LearningResult, content | {"file": str(options.output), "commands": commands})


def _list_folds(member: PredictionSet) -> list[str]:
    """The folds whose validation predictions make up `member`."""
    return sorted({FoldDirectory(mask.resolve().parents[1]).fold for mask in member.masks.values()})


def _find_references(members: EnsembleMembers, context: DatasetContext, directory: Path | None) -> dict[str, Path]:
    """Rejects the members' training cases and the dataset's test cases."""
    for member in members.predictions:
        if "all" in _list_folds(member):
            raise UserError(f"{member.directory} contains predictions of its own training cases. Use numbered folds.")
    test_cases = context.dataset.list_test_cases() if directory is None and context.dataset else []
    if leaked := format_truncated_list(set(test_cases).intersection(members.cases), 3):
        raise UserError(
            f"{leaked} are test cases, and fitting to them would bias the test scores. "
            "Pass the model directories instead, to use their validation cases."
        )
    is_validation = members.predictions[0].is_validation
    references = (
        require_masks(directory) if directory else context.find_references(members.cases, is_validation=is_validation)
    )
    if missing := format_truncated_list(set(members.cases) - references.keys()):
        raise UserError(f"There is no reference mask for {missing}. Pass their directory with --reference.")
    return references


def _build_next_commands(members: Sequence[PredictionSet], ensemble_path: Path) -> list[str]:
    directories = [f"predictions_{number}" for number in range(1, len(members) + 1)]
    commands = []
    for member, directory in zip(members, directories, strict=True):
        if member.is_validation and (name := ModelDirectory(member.metadata_directory.resolve()).name):
            model = ["-d", member.plans["dataset_name"], "-tr", name.trainer, "-p", name.plans]
            model += ["-c", name.configuration, "-f", *_list_folds(member)]
            commands.append(["predict", "-i", "INPUT_FOLDER", "-o", directory, *model, "--save_probabilities"])
    commands.append(["fuse", "apply", "--fusion", str(ensemble_path), "-i", *directories, "-o", "OUTPUT_FOLDER"])
    return [shlex.join(["nnunet-meta", *arguments]) for arguments in commands]
