import os

import pytest

from nnunet_meta import UserError
from nnunet_meta.options import SearchOptions, parse_slurm_options
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.utils.database_url import get_password_variables, strip_password
from nnunet_meta.utils.duration import format_duration, parse_duration


@pytest.mark.parametrize(("text", "seconds"), [("20m", 1200), ("1.5H", 5400), ("1d 12h", 129600), ("90 min", 5400)])
def test_budget_duration_round_trips(text, seconds):
    assert parse_duration(text) == parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("url", "password"),
    [
        ("postgresql://me:s3cret@db:5432/x?sslmode=require", "s3cret"),
        ("postgres://me:s3%40cret@db:5432/x?sslmode=require", "s3@cret"),
        ("postgresql+psycopg://me:s3@c/r?et@db:5432/x?sslmode=require", "s3@c/r?et"),
        ("postgresql://me@db:5432/x?password=s3cret&sslmode=require", "s3cret"),
    ],
)
def test_storage_option_strips_password_from_url(url, password, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "")
    assert SearchOptions(storage=url).storage == "postgresql://me@db:5432/x?sslmode=require"
    assert os.environ["PGPASSWORD"] == ""
    assert get_password_variables("postgresql://me@db:5432/x?sslmode=require") == {"PGPASSWORD": password}


def test_postgres_store_sends_password_only_to_its_own_server(monkeypatch):
    psycopg = pytest.importorskip("psycopg")
    from nnunet_meta.search.storage.postgresql import PostgresStore

    monkeypatch.delenv("PGPASSWORD", raising=False)
    sent = []

    def record_connection(_address, password, **_):
        sent.append(password or os.environ.get("PGPASSWORD"))
        raise psycopg.OperationalError("refused")

    monkeypatch.setattr(psycopg, "connect", record_connection)
    for url in ("postgresql://me:s3cret@first/x", "postgresql://me@second/x", "postgresql://me@first/x"):
        with pytest.raises(UserError, match="refused"):
            PostgresStore(strip_password(url), "study").read_clock()
    assert sent == ["s3cret", None, "s3cret"]


@pytest.mark.parametrize("url", ["mysql://me:s3cret@db/x", "me:s3cret@db", "postgresql://db/x?password=s3cret@a"])
def test_strip_password_rejects_invalid_url_without_echoing_it(url):
    with pytest.raises(UserError, match="--storage takes") as error:
        strip_password(url)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_limit": None}, "both --partition and --time-limit"),
        ({"time_limit": "2m"}, "5m or more"),
        ({"time_limit": "4:00:00"}, "not a duration"),
        ({"partition": "gpu\nls"}, "partition="),
        ({"sbatch": ["mem=4G\nls"]}, "sbatch's long options"),
    ],
)
def test_parse_slurm_options_rejects_invalid_values(options, message):
    with pytest.raises(UserError, match=message):
        parse_slurm_options({"partition": "gpu", "time_limit": "4h"} | options)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"lr": {"choices": [0.1], "per_level": True}}, "lr is one value for the network"),
        ({"filters": {"low": 8, "high": 16, "per_level": True}}, "filters needs choices"),
        ({"filters": {"choices": [8], "per_level": True}, "depth": [3, 4]}, "depth cannot vary"),
    ],
)
def test_search_space_rejects_invalid_per_level_dimension(table, message):
    with pytest.raises(UserError, match=message):
        SearchSpace.from_table(table, "space.toml")
