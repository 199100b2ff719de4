"""The HTML report: one page that holds its own data, styles and scripts."""

from spanbrake.console.report.page import DEFAULT_MAX_RUNS, Section, build_page

__all__ = ["DEFAULT_MAX_RUNS", "Section", "build_page"]
