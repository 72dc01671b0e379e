"""A local output is usable only if every node sees the same folder."""

import os
from contextlib import suppress

import ray

from pipeline.core.errors import UsageError
from pipeline.scheduler.ray.nodes import NODE_ID_LABEL, Node

_PATIENCE_S = 60


def require_visible(marker: str, output: str, nodes: list[Node]) -> None:
    """A node that does not answer is let through: each stage looks for the marker again."""
    exists = ray.remote(num_cpus=0, max_retries=0)(lambda path: os.access(path, os.F_OK))
    workers = [node for node in nodes if node.cpus or node.gpus]
    asked = {exists.options(label_selector={NODE_ID_LABEL: node.id}).remote(marker): node for node in workers}
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_PATIENCE_S)
    blind = []
    for answer in answered:
        with suppress(ray.exceptions.RayError):
            blind += [] if ray.get(answer) else [str(asked[answer])]
    if blind:
        raise UsageError(
            f"The output {output} is a local folder that these nodes cannot see: {', '.join(blind)}",
            "Use an s3:// output, or a folder that is mounted at the same path on every node.",
        )
