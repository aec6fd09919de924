"""The model directories of a search's final trainings, their predictions and their descriptions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import ModelDirectory, select_default_folds
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.holdout.prediction import predict_and_score
from nnunet_meta.holdout.result import Role, describe_folds
from nnunet_meta.holdout.scoring import count_trained_steps
from nnunet_meta.nnunet_compat import read_checkpoint
from nnunet_meta.recipe.fine_tuning import SOURCE_KEY
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import FULL_TRAINING_STEPS
from nnunet_meta.search import ranking
from nnunet_meta.search.budget.training_length import format_training_length
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import BASELINE


@dataclass(frozen=True)
class FinalModels:
    search: SearchState
    directories: Mapping[Role, list[Path]]
    """One for each seed."""
    folds: Mapping[Role, list[str]]
    user_baseline: Path | None

    @classmethod
    def find(
        cls, search: SearchState, folds: Sequence[int] | None, seed_count: int = 1, user_baseline: Path | None = None
    ) -> Self:
        """Use those of `folds` that every seed has finished. None, and a `user_baseline`, use all finished folds."""
        assert search.winner is not None
        candidates: dict[Role, int] = {"model": search.winner}
        if BASELINE in ranking.get_confirmation_trials(search.trial_log.read_records()):
            candidates["baseline"] = BASELINE
        directories = {
            role: [search.get_confirmed_model_directory(candidate, repeat) for repeat in range(seed_count)]
            for role, candidate in candidates.items()
        }
        if user_baseline:
            directories["baseline"] = [user_baseline]
        finished_folds = {}
        for role, paths in directories.items():
            # A seed whose training failed has no checkpoint.
            paths[1:] = [path for path in paths[1:] if "0" in ModelDirectory(path).find_checkpoints()]
            shared = set.intersection(*(set(ModelDirectory(path).find_checkpoints()) for path in paths))
            if folds is not None and paths != [user_baseline]:
                shared.intersection_update(map(str, folds))
            finished_folds[role] = select_default_folds(sorted(shared))
        return cls(search, directories, finished_folds, user_baseline)

    def select_folds(self, folds: Sequence[int], *, with_baseline: bool = True) -> Self:
        directories = {role: paths for role, paths in self.directories.items() if with_baseline or role == "model"}
        return replace(self, directories=directories, folds={role: list(map(str, folds)) for role in directories})

    def group_by_seed(self) -> list[dict[Role, Path]]:
        return [
            {role: paths[index] for role, paths in self.directories.items() if index < len(paths)}
            for index in range(len(self.directories["model"]))
        ]

    def get_prediction_directory(self, set_name: str, model_directory: Path) -> Path:
        # A baseline may have the model's name. One that won the confirmation is the model.
        suffix = "" if model_directory in self.directories["model"] else ".baseline"
        return self.search.directory / "predictions" / set_name / (model_directory.name + suffix)

    def predict_cases(self, dataset: Dataset, cases: list[str], set_name: str, device: str) -> list[dict[Role, Path]]:
        """Predict with the ensemble of each model's folds, and return the scored directories of each seed."""

        def predict(role: Role, model_directory: Path) -> Path:
            output_directory = self.get_prediction_directory(set_name, model_directory)
            predict_and_score(dataset, model_directory, self.folds[role], cases, output_directory, device)
            return output_directory

        return [{role: predict(role, path) for role, path in seed.items()} for seed in self.group_by_seed()]

    def count_baseline_steps(self) -> int | None:
        paths = self.directories.get("baseline", ())
        return min((count_trained_steps(path, self.folds["baseline"]) for path in paths), default=None)

    def describe_model(self) -> str:
        configuration = read_model_configuration(self.search.model_directory)
        description = self._describe_training("model", self.search.winner)
        if fixed_recipe := self.search.config.fixed_recipe:
            is_shortened = fixed_recipe.name == "stock" and get_recipe(configuration).step_count < FULL_TRAINING_STEPS
            description += f": {fixed_recipe.title}{', shortened' * is_shortened}"
        return description + ", fine-tuned" * (SOURCE_KEY in configuration)

    def describe_baseline(self) -> str:
        if self.user_baseline:
            folds = self.folds["baseline"]
            path = ModelDirectory(self.user_baseline).find_checkpoints()[folds[0]]
            epoch_count = read_checkpoint(path, "current_epoch")["current_epoch"]
            return f"{describe_folds(folds)}, {epoch_count} epochs: {self.user_baseline.name}"
        if not self.search.config.trains_baseline:
            return "none. To compare, give run --baseline DIR, or start a new run with --baseline equal-time"
        if "baseline" not in self.directories:
            return "has no score, as its training failed (see 'nnunet-meta status')"
        configuration = read_model_configuration(self.directories["baseline"][0])
        description = "nnU-Net's recipe" + ", shortened" * (get_recipe(configuration).step_count < FULL_TRAINING_STEPS)
        description += ", fine-tuned" * (SOURCE_KEY in configuration)
        if (overrides := self.search.config.start.baseline_overrides).get_settings():
            description += f", with {overrides}"
        return f"{self._describe_training('baseline', BASELINE)}: {description}"

    def _describe_training(self, role: Role, candidate: int | None) -> str:
        length = format_training_length(read_model_configuration(self.directories[role][0]))
        return f"{describe_folds(self.folds[role])}, {length}{_describe_skipped_steps(self.search, candidate)}"


def _describe_skipped_steps(search: SearchState, candidate: int | None) -> str:
    records = [record for record in search.trial_log.read_records() if record.key.candidate == candidate]
    step_count = max((record.skipped_steps for record in records), key=abs)
    if step_count < 0:
        return f", plus {-step_count} steps to use the budget"
    return f", less {step_count} steps as the machine slowed" if step_count else ""
