from pipeline.core.backends import TRAITS, Traits
from pipeline.core.filenames import GRAPH_FILE

__all__ = ["GRAPH_FILE", "TRAITS", "Traits"]
