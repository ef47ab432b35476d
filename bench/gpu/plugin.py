"""A pytest plugin for a run that must prove something, and may be cut short."""

import os

import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require", metavar="BACKEND-DEVICE", help="fail unless this backend runs")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Strict(config))


class Strict:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.passed, self.failed = config, 0, False
        self.backend, self.device = config.getoption("require").split("-")
        self.is_worker = hasattr(config, "workerinput")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        from student_ext import backends  # once conftest.py has set up Triton

        if reason := backends.why_missing(self.backend, self.device):
            pytest.exit(f"{self.backend} is missing: {reason}", pytest.ExitCode.TESTS_FAILED)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.when == "call" and report.passed
        self.failed |= report.failed
        if report.failed and not self.is_worker:  # pytest would keep it for the end
            self.config.get_terminal_writer().line(f"\n{report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logfinish(self) -> None:
        """A fault on the GPU fails all later calls of a process. xdist replaces one that exits."""
        if self.failed and self.is_worker:
            try:
                torch.get_device_module(self.device).synchronize()
            except RuntimeError:
                os._exit(1)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not (self.passed or self.is_worker or session.exitstatus):
            self.config.get_terminal_writer().line("\nevery test was skipped")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
