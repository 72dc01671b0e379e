"""The graphs that our Vulkan kernels take."""

from pathlib import Path

from pipeline.conversion.engine.dialect import Dialect
from pipeline.conversion.engine.obstacles import Obstacle
from pipeline.conversion.engine.vulkan.compiling import unsupported_parts
from pipeline.conversion.graph.names import module_paths
from pipeline.core.filenames import GRAPH_FILE
from pipeline.runtime.graph.storage import load_graph


class VulkanDialect(Dialect):
    def lint(self, folder: Path) -> list[Obstacle]:
        return list(map(Obstacle, unsupported_parts(folder / GRAPH_FILE, module_paths(load_graph(folder)))))
