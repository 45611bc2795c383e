"""The template environment that every page shares."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def create_environment() -> Environment:
    return Environment(
        loader=PackageLoader("freqseg.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
