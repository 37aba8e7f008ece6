import re

from docutils import nodes

project = "tune_sgd"
default_role = "code"


def link_to_built_pages(app, doctree):
    """The pages link to each other's source files, so that the links work in the repository too."""
    for link in doctree.findall(nodes.reference):
        if "refuri" in link:
            link["refuri"] = re.sub(r"^([\w-]+)\.rst", r"\1.html", link["refuri"])


def setup(app):
    app.connect("doctree-read", link_to_built_pages)
