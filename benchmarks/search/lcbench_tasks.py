"""LCBench's learning curves (Zimmer et al. 2021), by the surrogate of YAHPO Gym (Pfisterer et al. 2022)."""

from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import optuna
from optuna.distributions import FloatDistribution, IntDistribution

from nnunet_meta.samplers.encoding import Encoding
from nnunet_meta.utils.filesystem import JsonDict
from scripts.portfolio.selection import select_greedily

EPOCH_COUNT = 52
TASKS = {"odd": range(1, 36, 2), "even": range(2, 36, 2)}
RANDOM_RECIPE_COUNT = 4000
PORTFOLIO_SIZE = 4
# In the order of the model's inputs.
SPACE = {
    "batch_size": IntDistribution(16, 512, log=True),
    "learning_rate": FloatDistribution(1e-4, 0.1, log=True),
    "momentum": FloatDistribution(0.1, 0.99),
    "weight_decay": FloatDistribution(1e-5, 0.1),
    "num_layers": IntDistribution(1, 5),
    "max_units": IntDistribution(64, 1024, log=True),
    "max_dropout": FloatDistribution(0, 1),
}


class LCBench:
    def __init__(self, directory: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._model = onnxruntime.InferenceSession(directory / "model.onnx", options)
        encoding = Encoding(SPACE)
        points = np.random.default_rng(0).random((RANDOM_RECIPE_COUNT, len(SPACE)))
        self._recipes = np.array([list(encoding.decode(point).values()) for point in points])

    def _predict_accuracies(self, task: int, epochs: np.ndarray, recipes: np.ndarray) -> np.ndarray:
        inputs = np.column_stack([epochs, recipes]).astype(np.float32)
        return self._model.run(None, {"x_cat": np.full((len(inputs), 1), task, np.int32), "x_cont": inputs})[0][:, 1]

    def predict_curve(self, task: int, trial: optuna.Trial) -> list[float]:
        """Validation accuracy after each epoch."""
        recipe = [trial.params[name] for name in SPACE]
        return self._predict_accuracies(task, np.arange(1, EPOCH_COUNT + 1), np.tile(recipe, (EPOCH_COUNT, 1))).tolist()

    @cached_property
    def _final_accuracies(self) -> dict[int, np.ndarray]:
        epochs = np.full(RANDOM_RECIPE_COUNT, EPOCH_COUNT)
        return {
            task: self._predict_accuracies(task, epochs, self._recipes) for subset in TASKS.values() for task in subset
        }

    def compute_regret(self, task: int, accuracy: np.ndarray) -> np.ndarray:
        """0 at the best of the random recipes, and 1 at their median."""
        accuracies = self._final_accuracies[task]
        return (accuracies.max() - accuracy) / (accuracies.max() - np.median(accuracies))

    def select_portfolio(self, subset: str) -> list[JsonDict]:
        """For one half of the tasks, learned on the other half."""
        other_tasks = TASKS["even" if subset == "odd" else "odd"]
        indices = select_greedily(
            np.array([self.compute_regret(task, self._final_accuracies[task]) for task in other_tasks]), PORTFOLIO_SIZE
        )
        return [
            {
                name: distribution.to_external_repr(value)
                for (name, distribution), value in zip(SPACE.items(), recipe, strict=True)
            }
            for recipe in self._recipes[indices].tolist()
        ]
