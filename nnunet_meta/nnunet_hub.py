"""Patches for the model hub of nnU-Net 2.9. The import hook calls each with the imported module."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nnunet_meta.utils.filesystem import JsonDict

_HUB_SETUP = "Install the Python package nnunet-meta, which registers the trainer with nnU-Net."


def _is_plugin_trainer(name: str) -> bool:
    from importlib.metadata import entry_points

    return bool(entry_points(group="nnunet_meta.trainers", name=name))


def _has_plugin_trainer(variants: Sequence[str]) -> bool:
    return any(_is_plugin_trainer(variant.partition("__")[0]) for variant in variants)


def patch_hub_package(module: Any) -> None:
    """Our trainers are no part of nnU-Net, and our plans name a placeholder instead of the network's class."""
    ships_with_nnunet = module._ships_with_nnunet

    class NetworkForChecks(module._NetworkForChecks):
        def __init__(self, variant_directory: str, *arguments: Any, **keywords: Any) -> None:
            super().__init__(variant_directory, *arguments, **keywords)
            if _has_plugin_trainer([Path(variant_directory).name]):
                self.network_class = type(self.network).__name__

    module._NetworkForChecks = NetworkForChecks
    module._ships_with_nnunet = lambda trainer: not _is_plugin_trainer(trainer) and ships_with_nnunet(trainer)


def patch_hub_metadata(module: Any) -> None:
    """`hub.yaml` must declare our trainers as external, and the card must give a command that runs their models."""
    names = ("hub_template", "validate_hub_meta", "network_label", "render_readme")
    original = SimpleNamespace(**{name: getattr(module, name) for name in names})

    def build_template(dataset: str, data_license: str | None, per_source: bool, variants: list[str]) -> str:
        template = original.hub_template(dataset, data_license, per_source, variants)
        if not _has_plugin_trainer(variants):
            return template
        lines = ["url: TODO  # where users get nnunet-meta", "commit: TODO", f"instructions: {_HUB_SETUP}"]
        return template.replace("external_trainer: null", "\n  ".join(["external_trainer:", *lines]))

    def validate_metadata(metadata: JsonDict, dataset: str, variants: list[str]) -> list[str]:
        problems = original.validate_hub_meta(metadata, dataset, variants)
        if _has_plugin_trainer(variants) and not metadata.get("external_trainer"):
            problems.append(
                "hub.yaml: a model of nnunet-meta needs external_trainer with its url, commit and instructions. "
                "To publish one that runs on plain nnU-Net, package the output of 'nnunet-meta export --format nnunet'."
            )
        return problems

    def get_network_label(variant: JsonDict) -> str:
        # On nnU-Net's own plans the original label would name its default network.
        is_plugin = _is_plugin_trainer(variant.get("trainer", ""))
        return f"{variant['network']} (nnunet-meta)" if is_plugin else original.network_label(variant)

    def render_card(
        dataset_metadata: JsonDict, hub_metadata: JsonDict, info: JsonDict, *arguments: Any, **keywords: Any
    ) -> str:
        card = original.render_readme(dataset_metadata, hub_metadata, info, *arguments, **keywords)
        variants = [name for name in sorted(info["variants"]) if _has_plugin_trainer([name])]
        if not variants:
            return card
        card = re.sub(r"Set it up yourself and point .*?;", "It comes with nnunet-meta;", card, count=1)
        # The hub's client refuses every network from outside dynamic-network-architectures.
        models = [f"{info['dataset']}/{name}" for name in variants]
        usage = "\n".join(
            [
                f"`nnUNetv2_hub predict` cannot run a model of nnunet-meta. {_HUB_SETUP} Download this repository, "
                f"name the scans like `CASE_0000{info['file_ending']}`, and run in its directory:\n\n```bash",
                *(f"nnunet-meta predict -i scans -o masks -m {shlex.quote(model)}" for model in models),
                "```\n\n",
            ]
        )
        if info["default_variant"] in variants:
            return re.sub(r"(?ms)(?<=^## Use it\n\n).*?(?=^## )", lambda _: usage, card, count=1)
        return card.replace("\n## Trainer\n", f"\n{usage}## Trainer\n", 1)

    patches = (build_template, validate_metadata, get_network_label, render_card)
    vars(module).update(zip(names, patches, strict=True))
