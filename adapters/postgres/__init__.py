"""A journal in Postgres."""
