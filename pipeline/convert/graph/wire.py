from pipeline.runtime.graph.wire import bytes_of

__all__ = ["bytes_of"]
