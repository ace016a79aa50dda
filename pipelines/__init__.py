"""Ready pipelines, each beside its compiled YAML.

None is imported here: a pipeline's body runs at import, and must see the site that is set by then.
"""

__all__: list[str] = []
