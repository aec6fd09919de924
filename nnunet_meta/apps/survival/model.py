"""The survival model, which is stored as one JSON file of numbers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunet_meta.apps.survival.cases import SurvivalCases
from nnunet_meta.apps.survival.classifiers import SCORERS, VOTERS, Classifier, Matrix, Scaler, VotingEnsemble
from nnunet_meta.apps.survival.features import AGE, Features, FeatureSchema
from nnunet_meta.apps.survival.outcomes import CLASSES
from nnunet_meta.apps.survival.results import VOTE, FitRecord
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.utils.filesystem import JsonDict, check_format_version, read_json, write_json

FORMAT_VERSION = 1
DEFAULT_MODEL_FILE = "nnunet_meta_survival.json"
PROBABILITY_COLUMNS = [f"p_{name}" for name in CLASSES]


def to_matrix(rows: Iterable[Features], names: Sequence[str]) -> Matrix:
    return np.array([[row[name] for name in names] for row in rows], float).reshape(-1, len(names))


class SurvivalModel(NamedTuple):
    schema: FeatureSchema
    feature_names: list[str]
    ensemble: VotingEnsemble

    def get_selected_features(self, classifier: str) -> list[str]:
        return [self.feature_names[column] for column in self.ensemble.classifiers[classifier].scaler.columns]

    def predict_cases(self, cases: SurvivalCases) -> dict[str, dict[str, str | float]]:
        """Return each case's row of the output table."""
        without_age = cases.list_without_age(cases.masks) if AGE in self.get_selected_features(VOTERS[0]) else []
        if len(without_age) == len(cases.masks):
            raise UserError(
                "The model uses age, and none of these scans has one. Specify a table of ages with --table."
            )
        features = cases.extract_features(cases.masks)
        probabilities = self.ensemble.predict_probabilities(to_matrix(features.values(), self.feature_names))
        rows: dict[str, dict[str, str | float]] = {}
        for index, case in enumerate(features):
            is_empty = not any(features[case][f"{region}_volume_ml"] for region in self.schema.regions)
            vote = probabilities[VOTE][index]
            rows[case] = {
                "class": CLASSES[vote.argmax()],
                **{column: round(value, 6) for column, value in zip(PROBABILITY_COLUMNS, vote.tolist(), strict=True)},
                **{name: CLASSES[probabilities[name][index].argmax()] for name in self.ensemble.classifiers},
                "note": "; ".join(["no age"] * (case in without_age) + ["empty mask"] * is_empty),
            }
        return rows

    def save(self, path: Path, record: FitRecord) -> None:
        classifiers = {
            name: {
                "settings": classifier.hyperparameters,
                "sharpness": classifier.inverse_temperature,
                "scaling": {key: array.tolist() for key, array in classifier.scaler._asdict().items()},
                "arrays": {key: array.tolist() for key, array in classifier.arrays.items()},
            }
            for name, classifier in self.ensemble.classifiers.items()
        }
        fields = {"layout": self.schema.model_dump(), "features": self.feature_names, "weights": self.ensemble.weights}
        write_json(path, {"format": FORMAT_VERSION, **record, **fields, "classifiers": classifiers})

    @classmethod
    def load(cls, path: Path) -> SurvivalModel:
        if not path.is_file():
            raise UserError(f"Survival model {path} does not exist. Create one with 'nnunet-meta survival fit'.")
        stored = read_json(path)
        with wrap_decode_errors(path, "a survival model"):
            check_format_version(stored["format"], FORMAT_VERSION, path)
            classifiers = {name: _parse_classifier(stored["classifiers"][name]) for name in SCORERS}
            ensemble = VotingEnsemble(classifiers, stored["weights"])
            model = cls(FeatureSchema.model_validate(stored["layout"]), stored["features"], ensemble)
            # One prediction detects corruption before any scan is read.
            if not np.isfinite(ensemble.predict_probabilities(np.zeros((1, len(model.feature_names))))[VOTE]).all():
                raise ValueError("it contains NaN")
        return model


def _parse_classifier(stored: JsonDict) -> Classifier:
    scaler, arrays = ({key: np.array(value) for key, value in stored[field].items()} for field in ("scaling", "arrays"))
    return Classifier(Scaler(**scaler), arrays, stored["sharpness"], stored["settings"])
