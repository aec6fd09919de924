"""`run`: a search, the final trainings, the holdout evaluation and the report."""

from nnunet_meta.holdout.result import REPORT_FILE, RunReport
from nnunet_meta.options import RunOptions, SlurmOptions
from nnunet_meta.report.builder import get_default_page_path, lock_report, write_page
from nnunet_meta.report.external_scores import score_test_sets
from nnunet_meta.report.nested_cv import write_nested_report
from nnunet_meta.search.launcher import SearchSession, launch_search
from nnunet_meta.search.request import SearchRequest, build_search_request
from nnunet_meta.search.storage.base import retry_on_outage
from nnunet_meta.search.workers.supervisor import supervise_search
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.holdout_evaluation import evaluate_holdout
from nnunet_meta.workflows.results import RunResult


def start_run(
    dataset_id: int | str,
    options: RunOptions,
    slurm_options: SlurmOptions | None = None,
    *,
    check_test_scans: bool = True,
) -> RunResult:
    request = build_search_request(dataset_id, options, with_report=True, check_test_scans=check_test_scans)
    result: RunResult
    if slurm_options is not None:
        # submitit is optional.
        from nnunet_meta.search.slurm.submission import submit_search

        submission = submit_search(request, slurm_options, _run_locally)
        result = submission if options.dry_run else None
    else:
        result = _run_locally(request)
    if options.dry_run:
        logger.info("This was a dry run. Drop --dry-run to start.")
    return result


def _run_locally(request: SearchRequest) -> RunResult:
    if not request.options.nested:
        session = launch_search(request)
        return session.plan if request.options.dry_run else _complete_run(session)
    plans, searches = [], {}
    for fold_request in request.expand_outer_folds():
        assert fold_request.outer_fold is not None
        logger.info("\nOuter fold %d", fold_request.outer_fold)
        session = launch_search(fold_request)
        if request.options.dry_run:
            plans.append(session.plan)
        elif report := _complete_run(session):
            searches[fold_request.outer_fold] = session.search, report
    return write_nested_report(request.options.name, searches) if searches else plans or None


def _complete_run(session: SearchSession) -> RunReport | None:
    supervise_search(session)
    if session.execution.last_stage:
        return None
    search = session.search
    with lock_report(search):
        report = evaluate_holdout(session)
        try:
            report = score_test_sets(search, report, session.execution.device)
            logger.info("Writing the report")
            page = write_page(search, report, get_default_page_path(search), device=session.execution.device)
            report = report.model_copy(update={"page": page, "seconds": retry_on_outage(session.update_elapsed_time)})
        finally:
            # The scores are stored and printed even if a plot fails.
            write_json(search.directory / REPORT_FILE, report.model_dump(mode="json"))
            logger.info("\n%s", report)
    return report
