"""Why an export failed, at whose line, and what can be done about it."""

import traceback

from pipeline.convert.checkpoint.module.user_errors import located, root_cause, where
from pipeline.core.errors import FleetError, ModelError


def explain(error: Exception) -> FleetError:
    cause = root_cause(error)
    if isinstance(cause, FleetError):
        return type(cause)(cause.cause, cause.remedy)
    if type(cause).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return ModelError(
            f"The model's control flow depends on its data, at {where(cause) or 'a place unknown'}",
            "A graph cannot follow a Python branch on a tensor's value: use torch.where or torch.cond.",
        )
    if type(cause).__name__ == "DispatchError":
        return ModelError(
            f"The model uses an operator that has no ONNX form: {str(cause).partition('. ')[0]}",
            "Express it with other operators.",
        )
    traceback.print_exception(cause)
    return ModelError(
        f"The model cannot be exported: {located(cause)}",
        "Check `inputs` against its forward(). The stage's log has the whole traceback.",
    )
