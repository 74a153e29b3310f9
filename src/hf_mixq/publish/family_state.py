"""What each size of a family was begun for, and whether it was finished."""

from collections.abc import Iterable
from pathlib import Path

from hf_mixq.publish.provenance import read_summary
from hf_mixq.utils.io import fingerprint, read_json, require_schema, to_json, write_text

STATE, _SCHEMA = ".hf-mixq-family.json", "hf_mixq_family_state_v1"


def request_mark(source: object, *others: object) -> str:
    """It stands for all that decides a size's files. The source's part is apart, so that sizes can be compared."""
    return f"{fingerprint(source)}-{fingerprint(*others)}"


class FamilyState:
    def __init__(self, output: Path) -> None:
        self.output, self.sizes = output, self._read(output)

    @staticmethod
    def _read(output: Path) -> dict[str, list[str | None]]:
        """By folder: its request, and a mark of the report that it was finished with."""
        if not (path := output / STATE).is_file():
            return {}
        require_schema(state := read_json(path), _SCHEMA, path)
        return state.get("sizes") or {}

    def _result(self, label: str) -> str | None:
        summary = read_summary(self.output / label)
        return fingerprint({key: value for key, value in summary.items() if key != "tasks"}) if summary else None

    def was_finished(self, label: str, request: str) -> bool:
        """And its folder still has that run's report."""
        return self.sizes.get(label) == [request, self._result(label) or "absent"]

    def was_begun(self, label: str, request: str) -> bool:
        return self.sizes.get(label) == [request, None]

    def have_one_source(self, labels: Iterable[str]) -> bool:
        requests = [(label, self.sizes[label][0] or "") for label in labels if label in self.sizes]
        known = (request for label, request in requests if "-" in request and self.was_finished(label, request))
        return len({request.partition("-")[0] for request in known}) <= 1

    def mark(self, label: str, request: str, is_done: bool) -> None:
        self.sizes = self._read(self.output) | {label: [request, self._result(label) if is_done else None]}
        self.output.mkdir(parents=True, exist_ok=True)
        write_text(self.output / STATE, to_json({"schema": _SCHEMA, "sizes": self.sizes}))
