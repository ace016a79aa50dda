"""The tests marked `gpu`, none of which may be skipped."""

import sys
from xml.etree import ElementTree

from gpu.bench import Bench
from gpu.machine import ROOT
from gpu.results import Findings
from measure import Log


def run(bench: Bench) -> Findings:
    folder, report = ROOT / "tests" / "gpu", bench.folder / "junit.xml"
    command = [sys.executable, "-m", "pytest", folder, "-m", "gpu", "--verbose", "--tb=short"]
    command.append("--timeout=180")  # A test that hangs leaves time for the others.
    # The conftest.py above that folder imports the test bed, which needs more packages.
    command += [f"--confcutdir={folder}", f"--junitxml={report}", "-p", "no:cacheprovider"]
    Log(*command, cwd=bench.folder, echo=True, GPU_TESTS_DEVICE=bench.device, PYTEST_ADDOPTS="")
    (suite,) = ElementTree.parse(report).iter("testsuite")
    if int(suite.attrib["skipped"]):
        sys.exit(f"{suite.attrib['skipped']} of the {suite.attrib['tests']} tests were skipped.")
    return Findings(note=f"{suite.attrib['tests']} tests passed on {bench.device}.")
