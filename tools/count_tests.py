"""Prints how many test cases passed, failed and were skipped, from JUnit or Bazel event files."""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def count_junit(report: Path) -> Counter[str]:
    return Counter(map(outcome, ElementTree.parse(report).iter("testcase")))


def count_events(events: Path) -> Counter[str]:
    total: Counter[str] = Counter()
    for line in events.read_text().splitlines():
        result = json.loads(line).get("testResult")
        if result is None:
            continue
        cases: Counter[str] = Counter()
        for file in result.get("testActionOutput", []):
            if file["name"] == "test.xml":
                cases += count_junit(Path(unquote(urlparse(file["uri"]).path)))
        # A test program can fail after its last case, as when a sanitizer finds a leak.
        if result.get("status") != "PASSED":
            cases["failed"] = max(cases["failed"], 1)
        total += cases
    return total


def main() -> None:
    path = Path(sys.argv[1])
    total = count_junit(path) if path.suffix == ".xml" else count_events(path)
    print(total["passed"], total["failed"], total["skipped"])


if __name__ == "__main__":
    main()
