"""`nnunet-meta report`."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.options import DEFAULT_PLANS_NAME

__all__ = ["report"]


def report(
    dataset: int | str,
    name: str = DEFAULT_PLANS_NAME,
    configuration: str | None = None,
    output: Path | str | None = None,
    *,
    pictures: bool = True,
    by: Sequence[str] | str = (),
    table: Path | str | None = None,
    device: str | None = None,
    storage: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the HTML report of a running, stopped or finished search.

    Args:
        dataset: The dataset's ID or directory name.
        name: The search's plans identifier.
        configuration: The search's configuration. Required only if several searches have this name.
        output: An HTML file or a directory. By default, the search's directory.
        pictures: If false, the report shows no scan, and names no case or patient.
        by: Keys for subgroups: what `convert` recorded, a column of `table`, or `size`. `age=40,60` sets limits.
        table: A table with a row for each case or patient.
        device: Predicts the external test sets that have no scores yet. By default, the best one present.
        storage: A database URL that replaces the stored one.
        overwrite: Whether to replace a report at `output`.

    Returns:
        The path of the HTML file. Its figures and tables are also in the directory `STEM_files` beside it.

    Raises:
        UserError: If the search does not exist, its data has changed, or `output` cannot be replaced.
    """
    # Imported here, so that --help does not load torch.
    from nnunet_meta.report.builder import write_search_report
    from nnunet_meta.search.state import find_search
    from nnunet_meta.utils.hardware import resolve_device

    search = find_search(Dataset.find(dataset), name, configuration, storage)
    return write_search_report(
        search,
        output,
        with_pictures=pictures,
        overwrite=overwrite,
        device=resolve_device(device),
        by=[by] if isinstance(by, str) else by,
        table=Path(table) if table else None,
    )
