"""Sphinx's settings, for `make docs`."""

from importlib.metadata import version as installed

project = "safeddp"
release = installed("safeddp")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
napoleon_use_ivar = True


def show_example_as_code(app, what, name, value, options, lines):
    if "Example:" in lines:
        at = lines.index("Example:")
        lines[at : at + 1] = [".. rubric:: Example", "", ".. code-block:: python", ""]


def setup(app):
    app.connect("autodoc-process-docstring", show_example_as_code, priority=1)  # before napoleon
