"""One HTML file that needs no network and no script."""

from importlib.resources import files

import jinja2

from splitserve.loadtest.report.findings import findings
from splitserve.loadtest.report.plots import plots
from splitserve.loadtest.report.setting import setting_tables
from splitserve.loadtest.report.tables import result_tables
from splitserve.loadtest.results import Results

_TITLES = {"run": "Load test", "sweep": "Rate sweep", "ab": "A/B comparison", "soak": "Soak test"}


def render_page(results: Results) -> str:
    source = files("splitserve.loadtest.report").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        title=_TITLES[results.mode],
        started=results.started,
        findings=findings(results),
        setting=setting_tables(results),
        tables=result_tables(results),
        plots=plots(results),
    )
