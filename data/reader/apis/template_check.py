"""Check the fields of a request that only change its prompt if the target's chat template reads them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import as_json, is_blank

# Among a template's arguments, these act before any template is rendered.
_RENDERING_OPTIONS = ("chat_template", "continue_final_message")


@dataclass(frozen=True)
class TemplateCheck:
    """Holds one row against the way its prompt will be rendered.

    Where the template is not known, a field that it may read costs no row, and is named in `remarks`.
    """

    rendering: Rendering
    remarks: list[str]

    def require_arguments(self, field: str, wanted: Mapping[str, Any]) -> None:
        """Raise `UnappliedField` if a request's field asks for other values of the template's variables."""
        given = self.rendering.arguments
        differing = {name: value for name, value in wanted.items() if not is_blank(value) and given.get(name) != value}
        if not differing:
            return
        template = self.rendering.template
        variables = template.variables if template else given  # whoever sets an argument expects it to be read
        if differing := {name: value for name, value in differing.items() if name in (*variables, *_RENDERING_OPTIONS)}:
            raise UnappliedField(field, self._cure(field, differing))
        if template is None:
            self._remark(field)

    def require_effort(self, field: str, effort: object) -> None:
        """Raise `UnappliedField` if the template would be rendered otherwise with this reasoning effort."""
        if not isinstance(effort, str) or is_blank(effort):
            return
        wanted: dict[str, object] = {"reasoning_effort": effort}
        if effort == "none":
            wanted["enable_thinking"] = False
        self.require_arguments(field, wanted)

    def require_unread(self, field: str, cure: str) -> None:
        """Raise `UnappliedField` if the template reads the variable of this name, which no run can give it."""
        template = self.rendering.template
        if template is None:
            self._remark(field)
        elif field in template.variables:
            raise UnappliedField(field, cure)

    def require_own_template(self, field: str, value: object) -> None:
        """Raise `UnappliedField` if a value is another template than the target's. A mere label is none."""
        if is_blank(value):
            return
        template = self.rendering.template
        text = str(value).strip()
        if template is None:
            self._remark(field)
            return
        is_template = "{{" in text or "{%" in text or text in template.sources
        if is_template and text not in ("default", template.sources.get("default", "").strip()):
            cure = "Delete it from the rows, or train with that template's file as target.chat_template."
            raise UnappliedField(field, cure)

    def _remark(self, field: str) -> None:
        self.remarks.append(f"`{field}` is not applied, though the chat template, which is not known here, may read it")

    def _cure(self, field: str, wanted: Mapping[str, Any]) -> str:
        given = self.rendering.arguments
        if not self.rendering.is_from_recipe:
            return (
                f"Here all prompts are rendered with the template arguments {as_json(dict(given))}. "
                f"Leave out such rows, or delete `{field}` from them to measure them that way."
            )
        setting = shlex.quote(f"generation.template_args={as_json({**given, **wanted})}")
        return (
            f"All prompts of a run share their template arguments. To use rows like this one, give the recipe "
            f"{setting}. If they are to be rendered like the others, delete `{field}` from them."
        )
