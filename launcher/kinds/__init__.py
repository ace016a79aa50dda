"""One adapter for each kind of job: data and pure functions, no API calls. Private."""

__all__: list[str] = []
