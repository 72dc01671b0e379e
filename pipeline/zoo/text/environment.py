"""`${NAME}` and `${NAME:-default}` in a zoo's values."""

import os
import re

from pipeline.zoo.text.tree import Place, Problems

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?")


def substitute(text: str, place: Place, problems: Problems) -> str:
    """The value is put in after parsing, so it can never add YAML of its own. `$${` is a literal `${`."""

    def value_of(reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "$${":
            return "${"
        if name is None:
            message = (
                "'${' starts no variable. Write ${NAME} or ${NAME:-default}, or $${ for the text itself."
            )
        elif value := os.environ.get(name):
            return value
        elif default is not None:
            return default
        else:
            # An empty variable would quietly turn ${ROOT}/models into /models.
            state = "empty" if name in os.environ else "not set"
            message = f"the environment variable {name} is {state}. Set it, or write ${{{name}:-default}}."
        problems.add_root_cause(place, message)
        return reference[0]

    return _REFERENCE.sub(value_of, text)


def reads_a_variable(text: str) -> bool:
    """False if every reference fell back to its default, which the file itself holds."""
    return any(os.environ.get(found["name"]) for found in _REFERENCE.finditer(text) if found["name"])
