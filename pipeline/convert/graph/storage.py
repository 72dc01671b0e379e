from pipeline.runtime.graph.storage import GRAPH_FILE, Place, load_graph, mapped_from, save_graph, weights_of

__all__ = ["GRAPH_FILE", "Place", "load_graph", "mapped_from", "save_graph", "weights_of"]
