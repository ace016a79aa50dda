"""The error that a call to the Kubernetes API raises."""

import contextlib
from collections.abc import Iterator

from kfp_trainjob.contract.errors import Error


class ApiError(Error):
    is_cluster_fault = True

    def __init__(self, status: int, message: str, *, fix: str = "", evidence: str = "") -> None:
        super().__init__(message, fix=fix, evidence=evidence)
        self.status = status  # It is 0 when the server did not answer.
        self.retry_after = 0.0
        self.is_untrusted = False  # The server's certificate failed verification.

    @property
    def is_transient(self) -> bool:
        # 401 counts, because an expired token is usually about to be replaced.
        return self.status in (0, 401, 408, 429) or self.status >= 500

    @property
    def is_rejection(self) -> bool:
        """Return whether schema validation or an admission webhook rejected the object."""
        return self.status in (400, 422) or "denied the request" in self.message


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
