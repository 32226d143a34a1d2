"""Reading a Postgres URL as a team has it. No error quotes the URL, which may hold a password."""

import re
from typing import Any
from urllib.parse import parse_qs

import psycopg
from psycopg.conninfo import conninfo_to_dict

# SQLAlchemy adds a driver to the scheme. An "@" may end the password, or be in an option after the database.
# Any other would have a part of the password taken for the host, which errors show.
_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://((?:[^@/?]*@)?(?:[^@]*|[^@?]*/[^@?]*\?.*))")
_BAD_URL = (
    "the URL must be postgresql://[user[:password]@]host[:port][/database][?libpq's options],"
    " with special characters in the password percent-encoded"
)


def parse_url(url: str) -> tuple[dict[str, Any], str | None]:
    """libpq's options, and the schema if the URL has one."""
    if "\0" in url or not (match := _URL.fullmatch(url.strip())):
        raise ValueError(_BAD_URL)
    base, _, query = match[1].partition("?")
    schema = parse_qs(query, keep_blank_values=True).get("schema", [None])[-1]
    query = "&".join(each for each in query.split("&") if not each.startswith("schema="))
    query = re.sub(r"(^|&)ssl=(?!true)", r"\1sslmode=", query)  # asyncpg's name; libpq knows ssl=true itself
    try:
        options = conninfo_to_dict(f"postgresql://{base}?{query}")
    except (psycopg.Error, UnicodeError) as error:
        unknown = re.search(r'invalid URI query parameter: ("\w+")', str(error))
        if unknown and not re.search("@|password", query):  # or it may be a part of the password
            raise ValueError(f"the URL has the option {unknown[1]}, which libpq does not take") from None
        raise ValueError(_BAD_URL) from None
    if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise ValueError(_BAD_URL)
    return options, schema
