"""`${NAME}` and `${NAME:-default}` in a zoo's values."""

import os
import re

from pipeline.zoo.text.problems import Problems
from pipeline.zoo.text.tree import Text

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?")


def substituted(text: Text, problems: Problems) -> Text:
    """The value is put in after parsing, so it can never add YAML of its own. `$${` is a literal `${`."""
    template = None  # A default is no secret: the file itself holds it.

    def value_of(reference: re.Match[str]) -> str:
        nonlocal template
        name, default = reference["name"], reference["default"]
        if reference[0] == "$${":
            return "${"
        if name is None:
            message = (
                "'${' starts no variable. Write ${NAME} or ${NAME:-default}, or $${ for the text itself."
            )
        elif value := os.environ.get(name):
            template = str(text)
            return value
        elif default is not None:
            return default
        else:
            # An empty variable would quietly turn ${ROOT}/models into /models.
            state = "empty" if name in os.environ else "not set"
            message = f"the environment variable {name} is {state}. Set it, or write ${{{name}:-default}}."
        problems.add_root_cause(text.place, message)
        return reference[0]

    filled = _REFERENCE.sub(value_of, text)
    result = Text.at(text.place, filled, text.quoted, template)
    problems.may_quote(text.place, result)
    return result
