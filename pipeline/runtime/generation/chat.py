"""A conversation as a prompt. The template came with the checkpoint, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipeline.core.errors import SampleError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        self._defaults = {**special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateError as error:
            raise SampleError(f"the chat template cannot be read: {error}", "Give a plain text.") from None

    def render(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise SampleError("a message has no role", 'Write each as {"role": "user", "content": "..."}.')
        spoken = [{key: value for key, value in each.items() if value is not None} for each in messages]
        try:
            # As JSON, so that the template can call no method of the caller's objects.
            given = json.loads(json.dumps({**arguments, "messages": spoken}))
            return self._template.render(self._defaults | given)
        except Exception as error:  # a template can fail as any code can
            raise SampleError(f"the chat template does not take its messages: {error}") from None


class _GenerationTag(Extension):
    """It marks the assistant's words for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return [jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
