"""Rewrites api.rst from the docstrings, as text that needs no build. Run it after a change."""

import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

from sphinx.pycode import ModuleAnalyzer

PAGE = Path(__file__).with_name("api.rst")
HEAD = """\
.. Made from the docstrings by api_page.py.

.. default-role:: code

API
===

These names of `tune_sgd` are public, and those of `tune_sgd.mosaic <composer.rst>`__. `**settings`
stands for the `settings <settings.rst>`__. Bad input that only shows inside a worker is both a
`SettingsError` and a `ReplicaError`. Python's `help` also shows examples.
"""
NAMES = """
    sweep check init as_trainable TrialContext PyTorchTrainer PyTorchTrainable TrainingOperator
    script.as_trainable load_space report
    lightning.as_trainable huggingface.as_trainable PopulationBasedTraining DistributedSGD
    AdaptiveSearch AdaptiveScheduler
    load_experiment Experiment load_model loggers
    TuneSGDError SettingsError ReplicaError CheckpointError
""".split()  # noqa: SIM905
#: Only Tune or the package builds these and calls their methods.
NO_CALL = ("PyTorchTrainable", "Experiment", "TrainingOperator", "Error")
NO_MEMBERS = ("PyTorchTrainable", "PopulationBasedTraining", "AdaptiveScheduler", "Error")


def call_of(name, function):
    """Without types, and with the settings folded into `**settings`."""
    function = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    signature = inspect.signature(function, follow_wrapped=False)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    if "settings" in function.__code__.co_varnames and len(parameters) > 8:
        parameters = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        parameters.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD))
    return name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def text_of(thing):
    """Without its example, which `help` shows. Arguments and errors become one list."""
    text = inspect.getdoc(thing).partition("\n\nExample:")[0]
    text, *parts = re.split(r"\n\n(Args|Attributes|Returns|Raises):\n", text)
    items = []
    for title, part in zip(parts[::2], parts[1::2], strict=True):
        part, _, after = part.partition("\n\n")
        text += f"\n\n{after}" if after else ""
        if title == "Returns":
            items.append(f"Returns: {part}")
        else:
            start = "Raises " if title == "Raises" else ""
            entries = re.split(r"\n(?=\S)", textwrap.dedent(part))
            items += [start + "`{}`:{}".format(*each.split(":", 1)) for each in entries]
    paragraphs = [each if each.startswith("- ") else filled(each) for each in text.split("\n\n")]
    listed = "\n".join(filled(item, "- ", "  ") for item in items)
    return "\n\n".join(filter(None, [*paragraphs, listed]))


def filled(text, first="", later=""):
    indents = {"initial_indent": first, "subsequent_indent": later}
    return textwrap.fill(" ".join(text.split()), 100, **indents, break_on_hyphens=False)


def members_of(kind):
    """Each public attribute and method that is described, as it is written and its description."""
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("tune_sgd")):
        comments = ModuleAnalyzer.for_module(owner.__module__).find_attr_docs()
        for (scope, name), lines in comments.items():
            if scope == owner.__name__ and not name.startswith("_"):
                yield name, "\n".join(lines).strip()
        for name in (name for name in vars(owner) if not name.startswith("_")):
            if inspect.isfunction(member := getattr(owner, name)):
                yield call_of(name, member), text_of(member)
            elif inspect.isdatadescriptor(member) or inspect.ismethoddescriptor(member):
                yield name, text_of(member)


def member(head, text):
    first, _, rest = text.partition("\n\n")
    item = filled(f"``{head}``: {first}", "- ", "  ")
    return f"{item}\n\n{textwrap.indent(rest, '  ')}\n" if rest else item


def section(name):
    thing = pkgutil.resolve_name(f"tune_sgd.{name}")
    first, _, rest = text_of(thing).partition("\n\n")
    call = "" if name.endswith(NO_CALL) else f"``{call_of(name, thing)}``: "
    parts = [f"{name}\n{'-' * len(name)}", filled(call + first), rest]
    if inspect.isclass(thing) and not name.endswith(NO_MEMBERS):
        members = "\n".join(member(*each) for each in members_of(thing)).strip()
        parts += ["Its members:" * bool(members and rest), members]
    return "\n\n".join(filter(None, parts))


def page():
    return "\n".join([HEAD, *(f"{section(name)}\n" for name in NAMES)])


if __name__ == "__main__":
    PAGE.write_text(page())
