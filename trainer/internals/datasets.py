"""The private API of `datasets` that we use, which it has had since 1.0."""

from kfp_trainjob.contract.errors import UsageError


def fingerprint(dataset: object) -> str:
    """Return the hash by which `datasets` caches a dataset, which changes with its content."""
    if not (found := getattr(dataset, "_fingerprint", None)):
        raise UsageError(
            "This release of datasets does not tell kfp-trainjob when a dataset has changed.",
            fix="Upgrade kfp-trainjob, or save the dataset as Parquet files and pass their folder.",
        )
    return str(found)
