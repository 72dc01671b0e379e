"""Writing the file from which onnxruntime-genai loads a decoder's release."""

import json
from dataclasses import dataclass

from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH, Decoding
from pipeline.runtime.runners.protocol import LOGITS, PAST, PRESENT
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

CONFIG_FILE = "genai_config.json"
_UNEVEN_CACHE = f"It has no {CONFIG_FILE}, since onnxruntime-genai needs one shape for all keys and values."


@dataclass(frozen=True)
class Configured:
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConfigureGenai(Stage[Configured]):
    name = "configure"

    graph: Artifact
    signature: Artifact
    decoding: Decoding

    def run(self, workspace: Workspace) -> Configured:
        from pipeline.runtime.generation.sequences import Generator
        from pipeline.runtime.graph.storage import load_graph
        from pipeline.runtime.runners.shared_cache import SHARES_BUFFER

        signature, decoding = Signature.load(workspace.open(self.signature)), self.decoding
        model = load_graph(workspace.open(self.graph))
        pasts = [spec.shape for spec in signature.inputs if spec.name.startswith(PAST)]
        if len({shape[1::2] for shape in pasts}) > 1:
            return Configured((_UNEVEN_CACHE,))
        [logits] = [output.shape for output in model.graph.outputs if output.name == LOGITS]
        assert logits is not None
        context = Generator({ONLY_GRAPH: signature}, {}).context
        decoder = {
            "filename": GRAPH_FILE,
            "num_hidden_layers": len(pasts) // 2,
            "num_key_value_heads": pasts[0][1],
            "head_size": pasts[0][3],
            "inputs": {spec.name: spec.name for spec in signature.inputs if not spec.name.startswith(PAST)}
            | {f"past_{part}_names": f"{PAST}%d.{part}" for part in ("key", "value")},
            "outputs": {LOGITS: LOGITS}
            | {f"present_{part}_names": f"{PRESENT}%d.{part}" for part in ("key", "value")},
        }
        config = {
            "model": {
                "type": "decoder",  # its plain decoder, whatever the architecture
                "context_length": context,
                "vocab_size": logits[-1],
                "eos_token_id": decoding.end_tokens,
                "pad_token_id": decoding.pad_token,
                "tokenizer_dir": "assets/preprocess",
                "decoder": decoder,
            },
            "search": {
                "max_length": context,
                "min_length": decoding.min_length,
                "repetition_penalty": decoding.repetition_penalty,
                "past_present_share_buffer": SHARES_BUFFER in model.metadata_props,
            },
        }
        (workspace.out / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
        return Configured()
