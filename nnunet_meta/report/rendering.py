"""Renders the HTML templates."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_meta.evaluation.results import CONFIDENCE
from nnunet_meta.evaluation.tables import format_p_value
from nnunet_meta.outputs.staging import stage_file
from nnunet_meta.utils.duration import format_duration


def write_html(path: Path, template_name: str, /, **variables: object) -> None:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, extensions=["jinja2.ext.do"], undefined=StrictUndefined
    )
    environment.filters |= {
        "base64": lambda content: b64encode(content).decode(),
        "duration": format_duration,
        "p_value": lambda p_value: f"= {format_p_value(p_value)}".replace("= <", "< "),
        "percent": lambda fraction: f"{100 * fraction:.2f}",
        "points": lambda fraction: f"{100 * fraction:+.2f}",
    }
    # Imported macros see globals, but not the variables of `render`.
    environment.globals |= {"confidence": f"{CONFIDENCE:.0%}", **variables}
    html = environment.get_template(template_name).render().lstrip()
    with stage_file(path) as staged:
        staged.write_text(html, encoding="utf-8", errors="replace")
