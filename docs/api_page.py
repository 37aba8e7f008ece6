"""Rewrites api.rst from the docstrings, as text that needs no build. Run it after a change."""

import inspect
import pkgutil
import textwrap
from pathlib import Path

from sphinx.ext.napoleon import Config, GoogleDocstring
from sphinx.pycode import ModuleAnalyzer

PAGE = Path(__file__).with_name("api.rst")
HEAD = """\
.. Made from the docstrings by api_page.py.

.. default-role:: code

API
===

These names are public, with `MosaicTrainer`, `MosaicTrainable` and `RayLogger` in `tune_sgd.mosaic`
(see `Composer <composer.rst>`__). All else is private. `**settings` stands for the
`settings <settings.rst>`__. Bad input that only shows inside a worker, such as a creator's return
value, is both a `SettingsError` and a `ReplicaError`.

.. contents::
   :local:
   :depth: 1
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
STYLE = Config(napoleon_use_param=False, napoleon_use_ivar=True)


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
    return str(GoogleDocstring(inspect.getdoc(thing), STYLE)).strip()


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


def section(name):
    thing = pkgutil.resolve_name(f"tune_sgd.{name}")
    parts = [f"{name}\n{'-' * len(name)}"]
    if not name.endswith(NO_CALL):
        indents = {"initial_indent": " " * 3, "subsequent_indent": " " * 7}
        call = textwrap.fill(call_of(f"tune_sgd.{name}", thing), 96, **indents)
        parts += [".. code-block:: python", call]
    parts.append(text_of(thing))
    if inspect.isclass(thing) and not name.endswith(NO_MEMBERS):
        parts += [f"``{head}``\n{textwrap.indent(text, '   ')}" for head, text in members_of(thing)]
    return "\n\n".join(parts)


def page():
    return "\n".join([HEAD, *(f"{section(name)}\n" for name in NAMES)])


if __name__ == "__main__":
    PAGE.write_text(page())
