"""The plans and directory of each final training, and the export of the winner's."""

from pathlib import Path

from nnunet_meta.data.model_directory import ModelDirectory, format_seed_name
from nnunet_meta.outputs.staging import commit_entries
from nnunet_meta.preprocessing.plans_file import SEED_OWNER_KEY, write_configuration
from nnunet_meta.recipe.resolver import BasePlans, get_recipe
from nnunet_meta.recipe.stored import update_entry
from nnunet_meta.search import ranking
from nnunet_meta.search.final_plan import build_no_result_error, set_seed
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import BASELINE, TrialKey, TrialRecord
from nnunet_meta.utils.filesystem import JsonDict, write_json

# Keeps the seeds of runs with consecutive values of `--seed` apart.
SEED_STRIDE = 1000


def resolve_final_configuration(search: SearchState, key: TrialKey) -> JsonDict:
    confirmation = search.confirmation
    assert confirmation is not None
    configuration = confirmation.configurations[key.candidate]
    if key.repeat == 0:
        return configuration
    seed = ((get_recipe(configuration).seed or search.config.seed) + SEED_STRIDE * key.repeat) % 2**31
    provenance = {SEED_OWNER_KEY: search.config.name}
    return update_entry(set_seed(configuration, seed), splits=search.config.folds, search=provenance)


def prepare_final_training(
    search: SearchState, key: TrialKey, configuration: JsonDict, base: BasePlans
) -> tuple[JsonDict, Path]:
    """Return the plans and the `nnUNet_results` of a final training. A further seed's plans are also written."""
    name, results_directory = format_seed_name(search.config.name, key.repeat), search.dataset.results.parent
    if key.is_confirmation or key.candidate == BASELINE != search.winner:
        return base.build_plans(configuration, name), search.get_confirmation_root(key.candidate)
    if key.repeat:
        return write_configuration(search.dataset, base, name, configuration), results_directory
    if search.winner is None:
        return base.build_plans(configuration, name), results_directory
    return ModelDirectory(search.model_directory).read_plans(), results_directory


def export_selected_model(search: SearchState, records: list[TrialRecord], base: BasePlans) -> None:
    """Every step is idempotent, so the export can be repeated after a kill."""
    confirmation = search.confirmation
    assert confirmation is not None
    winner = ranking.select_winner(records, baseline_may_win=confirmation.baseline_may_win)
    if winner is None:
        raise build_no_result_error(search, [record for record in records if record.key.fold == 0])
    scores = {candidate: record.score for candidate, record in ranking.get_confirmation_trials(records).items()}
    outcome = {
        "winner": "baseline" if winner == BASELINE else "finalist",
        "baseline_validation_dice": scores.get(BASELINE),
        "finalist_validation_dice": scores.get(confirmation.finalist),
    }
    configuration = update_entry(confirmation.configurations[winner], search=outcome)
    plans = write_configuration(search.dataset, base, search.config.name, configuration)
    model = ModelDirectory(search.model_directory)
    commit_entries(search.get_confirmed_model_directory(winner).iterdir(), model.path)
    write_json(model.plans_path, plans)
    write_json(search.winner_file, {"winner": winner}, durable=True)
