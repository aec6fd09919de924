"""The first command that requests a search creates it. Later ones attach to it if their request is the same."""

import hashlib
import json
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.raw_files import hash_training_cases
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.options import EQUAL_TIME, RunOptions
from nnunet_meta.preprocessing.plans_file import check_name_available, delete_named_artifacts
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.stored import RECIPE_FORMAT
from nnunet_meta.search.config import SearchConfig
from nnunet_meta.search.nested_cv import format_outer_name
from nnunet_meta.search.state import SearchState, list_search_directories
from nnunet_meta.search.storage.base import StorageUnavailableError
from nnunet_meta.search.storage.file import check_locks_are_shared, get_host_name
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json

if TYPE_CHECKING:
    from nnunet_meta.search.request import SearchRequest


def compute_identity(dataset: Dataset, base: BasePlans, fingerprint: JsonDict) -> JsonDict:
    """Digest the inputs, other than options, that must be equal on every machine."""

    def compute_digest(*parts: object) -> str:
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    geometry = [sorted(fingerprint[key]) for key in ("shapes_after_crop", "spacings")]
    intensities = fingerprint["foreground_intensity_properties_per_channel"]
    # The last digits of a mean depend on the machine.
    ranges = {channel: (statistics["min"], statistics["max"]) for channel, statistics in intensities.items()}
    return {
        "dataset": compute_digest(geometry, ranges, base.dataset_json["labels"]),
        "base configuration": compute_digest(base.configuration),
        "recipe format": RECIPE_FORMAT,
        **hash_training_cases(dataset),
    }


def check_config_matches(search: SearchState, request: SearchRequest, identity: JsonDict, config: SearchConfig) -> None:
    options = request.dump_resume_options()
    changes = [f"--{key.replace('_', '-')}" for key, value in options.items() if config.request.get(key) != value]
    if request.options.baseline == EQUAL_TIME and not config.trains_baseline:
        changes.append("--baseline")
    changes += config.list_identity_changes(identity)
    if config.folds != request.cohort.folds or config.patients != request.cohort.patients:
        changes.append("split of patients")
    if changes:
        raise UserError(
            f"The name '{config.name}' is taken by a search with another {format_truncated_list(changes)} "
            f"({config.storage or search.directory}). To resume or join it, repeat its options on the same data and "
            "version. Otherwise choose another --name, or add --overwrite to delete it."
        )


def find_resumed_config(dataset: Dataset, options: RunOptions) -> SearchConfig | None:
    """Find the search that `options` would resume, or one of its outer folds, without creating base plans."""
    if options.overwrite:
        return None
    plans_file = dataset.get_plans_path(options.base_plans)
    plans = read_json(plans_file) if plans_file.is_file() else {}
    planned = plans.get("configurations") if isinstance(plans, dict) else None
    defaults = ["3d_fullres", "2d"] if not planned else ["3d_fullres" if "3d_fullres" in planned else "2d"]
    pattern = format_outer_name(options.name, "[0-9]*") if options.nested else options.name
    name = format_outer_name(options.name, 0) if options.nested else options.name
    for configuration in [options.configuration] if options.configuration else defaults:
        if directories := list_search_directories(dataset, pattern, configuration):
            return SearchState(dataset, directories[0]).config
        search = SearchState(dataset, dataset.get_search_directory(name, configuration), options.storage)
        if config := search.read_database_config() if options.storage else None:
            return config
    return None


def find_existing_config(search: SearchState, base: BasePlans, options: RunOptions) -> SearchConfig | None:
    """Find the search to attach to. If the directory holds none, also check that the name is available."""
    # Acquiring the lock would create its file, and a refused request or a dry run must leave nothing behind.
    lock = _create_startup_lock(search)
    with lock if Path(lock.lock_file).exists() else nullcontext():
        if search.config_file.is_file() and not options.overwrite:
            search.check_storage()
            _check_can_join(search)
            return search.config
        check_name_available(search.dataset, base, options)
        config = search.read_database_config() if search.storage else None
        if config is None or options.overwrite:
            return None
        if search.is_primary_for(config) and search.trial_log.read_records():
            raise UserError(f"{search.storage} holds this search, but {search.directory} is missing. Add --overwrite.")
        return config


def create_or_attach_search(
    search: SearchState,
    new_config: SearchConfig,
    base: BasePlans,
    options: RunOptions,
    check_config: Callable[[SearchConfig], None],
) -> None:
    """Store `new_config`, unless a concurrent command has stored one. That one must pass `check_config`."""
    database = search.database if search.storage else None
    with _create_startup_lock(search), database.lock("setup") if database else nullcontext():
        if options.overwrite:
            _delete_search(search, base, options.name)
        if search.config_file.is_file():
            search.check_storage()
            check_config(search.config)
            return
        config = search.read_database_config() if database else None
        if config is None and database:
            if not search.results_id_file.is_file():
                write_json(search.results_id_file, uuid.uuid4().hex, durable=True)
            results_id = read_json(search.results_id_file)
            config = new_config.model_copy(update={"storage": search.storage, "home": results_id})
            search.trial_log.synchronize_study()
            database.write_attribute("setup", config.model_dump(mode="json"))
        config = (config or new_config).model_copy(update={"storage": search.storage})
        check_config(config)
        write_json(search.config_file, config.model_dump(mode="json"), durable=True)


def _create_startup_lock(search: SearchState) -> FileLock:
    return FileLock(search.dataset.results / ".nnunet_meta_locks" / f"{search.directory.name}.lock")


def _check_can_join(search: SearchState) -> None:
    if search.config.storage is None:
        records = search.trial_log.read_records()
        if any(record.is_running and record.host != get_host_name() for record in records):
            check_locks_are_shared(search.directory)


def _delete_search(search: SearchState, base: BasePlans, name: str) -> None:
    old_searches = [SearchState(search.dataset, search.directory)] if search.config_file.is_file() else []
    if search.storage and search.read_database_config():
        old_searches.append(SearchState(search.dataset, search.directory, search.storage))
    for old in old_searches:
        # The database of an old search may no longer exist.
        with suppress(StorageUnavailableError):
            if old.trial_log.find_live_supervisors(old.trial_log.read_records()):
                raise UserError(f"The search in {search.directory} is running. Stop it before you add --overwrite.")
            if old.storage or (old.config.storage and old.is_primary_for(old.config)):
                old.database.delete()
    delete_named_artifacts(search.dataset, base, name)
