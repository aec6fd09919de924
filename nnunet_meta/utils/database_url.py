"""A database's address, which is stored and printed, apart from its password, which never is."""

from urllib.parse import parse_qsl, unquote, urlencode

from nnunet_meta.exceptions import UserError

SCHEMES = ("postgresql", "postgres", "postgresql+psycopg", "postgresql+psycopg2")
PASSWORD_VARIABLE = "PGPASSWORD"

# Not in `os.environ`, from which the driver would send a password to every server.
_passwords_by_url: dict[str, str] = {}


def strip_password(url: str) -> str:
    """The password is kept in memory, for connections to the returned address only."""
    scheme, _, rest = url.strip().partition("://")
    # Not `urlsplit`, which would take the part of a password after a '/' or '?' for a path or a query.
    login, at, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    place, _, query = place.partition("?")
    settings = dict(parse_qsl(query))
    password = settings.pop("password", unquote(password))
    if scheme.lower() not in SCHEMES or "password=" in login or "sslpassword" in settings:
        raise UserError(
            "--storage takes postgresql://USER@HOST:PORT/DATABASE. "
            f"Give the password in {PASSWORD_VARIABLE} or ~/.pgpass, or drop --storage to use the search directory."
        )
    address = f"postgresql://{user}{at}{place}{'?' * bool(settings)}{urlencode(settings)}"
    if password:
        _passwords_by_url[address] = password
    return address


def get_password(address: str) -> str | None:
    """The one that the URL held. For None, the driver reads PGPASSWORD or ~/.pgpass."""
    return _passwords_by_url.get(address)


def get_password_variables(address: str | None) -> dict[str, str]:
    """For the environment of a worker or SLURM job, which connects to no other address."""
    return {PASSWORD_VARIABLE: password} if address and (password := get_password(address)) else {}
