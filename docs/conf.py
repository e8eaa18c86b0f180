"""The Sphinx configuration. Build the site with: sphinx-build -W docs build/html"""

import lsscov

project = "lsscov"
author = "The lsscov developers"
project_copyright = author
release = lsscov.__version__

extensions = [
    "myst_nb",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.mathjax",
]
default_role = "literal"
templates_path = ["_templates"]
html_theme = "furo"
html_title = f"lsscov {release}"

myst_enable_extensions = ["dollarmath", "deflist"]
myst_heading_anchors = 3
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600
nb_merge_streams = True

autodoc_typehints = "none"
autodoc_member_order = "groupwise"
numpydoc_show_class_members = False
