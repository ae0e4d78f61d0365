"""A real package, because pgx installs one called `tests` that would otherwise hide this one."""
