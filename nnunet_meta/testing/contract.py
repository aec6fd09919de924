"""The contract tests that every network architecture must pass."""

import io
import json
import math
import re
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pytest
import torch
from torch import Tensor

from nnunet_meta.inference.optimization import optimize_for_inference
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.network_size import measure_network
from nnunet_meta.recipe.resolver import apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.topology import compute_total_strides
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.utils.filesystem import JsonDict

__all__ = ["NetworkContract"]


class Task(NamedTuple):
    patch: tuple[int, ...]
    spacing: tuple[float, ...]
    channels: int
    outputs: int
    """Classes or regions. A single output is one region."""


TASKS = {
    "2d": Task((48, 32), (1, 1), 1, 3),
    "2d-deep": Task((256, 16), (1, 4), 3, 1),
    "3d": Task((16, 16, 16), (1, 1, 1), 2, 2),
    "3d-thick-slices": Task((10, 32, 32), (4, 1, 1), 4, 5),
}
every_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
two_tasks = pytest.mark.parametrize("task", [TASKS["2d"], TASKS["3d-thick-slices"]], ids=["2d", "3d"])


class NetworkContract:
    """Subclass it as `TestMyNetwork`, with a `recipe` that names the architecture and keeps it small."""

    recipe: ClassVar[JsonDict]

    def build_configuration(self, task: Task) -> JsonDict:
        base = build_synthetic_plans(task.patch, task.spacing)
        return apply_recipe(base.configuration, Recipe.parse(self.recipe, "recipe"))

    def build_network(self, task: Task, *, deep_supervision: bool = True, seed: int = 0) -> Any:
        torch.manual_seed(seed)
        configuration = self.build_configuration(task)
        return build_network(configuration, task.channels, task.outputs, deep_supervision=deep_supervision)

    def generate_image(self, task: Task) -> Tensor:
        return torch.randn(2, task.channels, *task.patch, generator=torch.Generator().manual_seed(0))

    @every_task
    def test_plans_round_trip_through_json(self, task: Task) -> None:
        stored = json.loads(json.dumps(self.build_configuration(task)))
        assert apply_recipe(stored, get_recipe(stored)) == stored

    @every_task
    def test_outputs_match_deep_supervision_scales(self, task: Task) -> None:
        strides = self.build_configuration(task)["architecture"]["arch_kwargs"]["strides"]
        scales = [compute_total_strides(strides[:stage]) for stage in range(1, len(strides))]
        expected = [[size // stride for size, stride in zip(task.patch, scale, strict=True)] for scale in scales]
        network = self.build_network(task).eval()
        outputs = network(self.generate_image(task))
        assert [list(output.shape) for output in outputs] == [[2, task.outputs, *shape] for shape in expected]
        network.decoder.deep_supervision = False
        torch.testing.assert_close(network(self.generate_image(task)), outputs[0])

    @every_task
    def test_backward_reaches_every_parameter(self, task: Task) -> None:
        network = self.build_network(task)
        torch.stack([output.square().mean() for output in network(self.generate_image(task))]).sum().backward()
        weights = dict(network.named_parameters())
        assert not [name for name, weight in weights.items() if weight.grad is None or not weight.grad.isfinite().all()]

    @two_tasks
    def test_state_dict_round_trip_preserves_output(self, task: Task) -> None:
        trained, file = self.build_network(task), io.BytesIO()
        trained(self.generate_image(task))
        torch.save(trained.state_dict(), file)
        loaded = self.build_network(task, deep_supervision=False, seed=1)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(loaded.eval()(self.generate_image(task)), trained.eval()(self.generate_image(task))[0])

    def build_perturbed_network(self, task: Task) -> Any:
        """With noise on the weights, since some start at zero and would hide a whole branch."""
        network = self.build_network(task, deep_supervision=False)
        with torch.no_grad():
            for weight in network.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.05)
            network(self.generate_image(task))
        return network.eval()

    @two_tasks
    def test_inference_optimization_preserves_output(self, task: Task) -> None:
        network = self.build_perturbed_network(task)
        with torch.inference_mode():
            expected = network(self.generate_image(task))
        network = optimize_for_inference(network, torch.device("cpu"))
        with torch.inference_mode():
            actual = network(self.generate_image(task))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))

    @two_tasks
    def test_onnx_export_preserves_output(self, task: Task, tmp_path: Path) -> None:
        pytest.importorskip("onnxruntime")
        from nnunet_meta.inference.onnx_export import RELATIVE_TOLERANCE, verify_graph, write_graph

        network, shape = self.build_perturbed_network(task), [task.channels, *task.patch]
        write_graph(network, shape, tmp_path / "model.onnx")
        assert verify_graph(network, shape, tmp_path / "model.onnx") <= RELATIVE_TOLERANCE

    @two_tasks
    def test_mixed_precision_stays_finite(self, task: Task) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        network = self.build_network(task).to(device)
        with torch.autocast(device, torch.half):
            outputs = network(4 * self.generate_image(task).to(device))
        torch.stack([output.float().square().mean() for output in outputs]).sum().backward()
        assert all(output.isfinite().all() for output in outputs)
        assert all(weight.grad.isfinite().all() for weight in network.parameters())

    @two_tasks
    def test_compile_has_no_graph_break(self, task: Task) -> None:
        torch.compiler.reset()
        network = self.build_network(task)
        results = []
        for forward in (network, torch.compile(network, backend="eager", fullgraph=True)):
            torch.manual_seed(0)
            results.append(forward(self.generate_image(task)))
        torch.testing.assert_close(*results)

    @two_tasks
    def test_forward_rejects_indivisible_patch_and_suggests_size(self, task: Task) -> None:
        with pytest.raises(ValueError, match=re.escape(f"Pad it to {list(task.patch)}")):
            self.build_network(task)(self.generate_image(task)[..., 1:])

    def test_memory_is_linear_in_patch_volume(self) -> None:
        task = TASKS["3d"]
        small, large = ([factor * size for size in task.patch] for factor in (4, 16))
        configurations = [self.build_configuration(task) | {"patch_size": patch} for patch in (small, large)]
        byte_counts = [measure_network(item, task.channels, task.outputs).patch_bytes for item in configurations]
        assert 1 < byte_counts[1] / byte_counts[0] < 1.25 * math.prod(large) / math.prod(small)
