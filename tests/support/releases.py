"""Real releases of small ONNX graphs, made by the product's own stages, with no Ray and no torch."""

import dataclasses
import itertools
import json
import shutil

import onnx

from pipeline.conversion.engine.build_stage import Build
from pipeline.conversion.engine.probe_stage import Probe
from pipeline.conversion.release.golden.golden_stage import SampledGolden
from pipeline.conversion.validate.measure import measure
from pipeline.core.backends import TRAITS
from pipeline.core.batches import Batch, write_batches
from pipeline.core.made_up import made_up_inputs
from pipeline.core.tasks import ONLY_GRAPH, OnePass, TwoTowers
from pipeline.core.tolerance import Limits
from pipeline.core.variants import Variant
from pipeline.runtime.current import Current, promote
from pipeline.runtime.manifest import FileDigest, GraphRecord, Manifest, Provenance, release_id
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.runtime.sealed import seal, unseal
from pipeline.store import open_store
from pipeline.store.artifact import Artifact, file_sha256
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.backend_graphs import ONE_PROFILE, graph, normal, signature_of

TOWERS = TwoTowers(logit_scale=10.0, logit_bias=-2.0)


def linear(seed=0, scale=1.0):
    text = "linear (float[batch, 32] x) => (float[batch, 16] y) { y = MatMul(x, w) }"
    return graph(text, w=normal(32, 16, seed=seed) * scale)


def towers(text=0, image=0):
    """The graphs of `TOWERS`, by name. The arguments seed their weights."""
    reads = """g (float[batch, 32] words, float[batch, 32] mask) => (float[batch, 16] text_embeds) {
        kept = Mul(words, mask)
        text_embeds = MatMul(kept, w)
    }"""
    sees = (
        "g (float[batch, 32] pixels) => (float[batch, 16] image_embeds) { image_embeds = MatMul(pixels, w) }"
    )
    return {
        "text": graph(reads, w=normal(32, 16, seed=text)),
        "image": graph(sees, w=normal(32, 16, seed=100 + image)),
    }


class Publisher:
    compute_capability = 89

    def __init__(self, stages, output):
        self.stages, self.output, self.store = stages, output, open_store(output)
        self._count = itertools.count()

    def __call__(self, model=None, *, name="net", backend="onnxruntime", precision="fp32", **options):
        """Publishes a graph or `towers` for the target `t`, and returns its folder in the output."""
        variant, run_id = Variant(name, "t", precision), f"{next(self._count):04}"
        is_several, artifact, records = isinstance(model, dict), Artifact(), {}
        for part, proto in (model if is_several else {ONLY_GRAPH: model or linear()}).items():
            own = {key: value[part] if isinstance(value, dict) else value for key, value in options.items()}
            made, records[part] = self._make(proto, backend, self.stages.root / run_id / part, **own)
            artifact |= made.under(part) if is_several else made
        manifest = Manifest(
            **variant._asdict(),
            backend=backend,
            status="built" if TRAITS[backend].builds else "validated",
            run_id=run_id,
            files={path: FileDigest(blob.sha256, blob.size) for path, blob in artifact.files.items()},
            source=Provenance("", {}),
            tolerance=Limits(**DEFAULT_TOLERANCES[precision]),
            task=TOWERS if is_several else OnePass(),
            graphs=records,
        )
        release = release_id(manifest.to_bytes())
        folder = f"{variant.folder}/{release}"
        for path in artifact.files:
            self.store.upload(self.stages.folder(artifact) / path, f"{folder}/{path}")
        self.store.write(f"{folder}/manifest.json", manifest.to_bytes())
        promote(self.store, variant, Current(release, manifest.status, f"inputs of {run_id}", run_id))
        return folder

    def _make(self, model, backend, work, profiles=ONE_PROFILE, truth=None, measured=None, says=()):
        """`truth` gives the golden outputs and `measured` the manifest's metrics: by default, the graph.

        `says` holds pairs that replace what the builder put in `built_for`.
        """
        stages, signature = self.stages, signature_of(model, profiles)
        for part in ("graph", "measured", "signature"):
            (work / part).mkdir(parents=True)
        onnx.save(model, work / "graph/model.onnx")
        onnx.save(measured or model, work / "measured/model.onnx")
        signature.save(work / "signature")
        lowered, described = stages.add(work / "graph"), stages.add(work / "signature")

        batches = [
            Batch(name, made_up_inputs(signature, sizes, seed), *[Layout(signature).batch_size(sizes)] * 2)
            for seed, (name, sizes) in enumerate(signature.cases())
        ]
        reference = Session((truth or model).SerializeToString())
        for part, chosen in {"shapes": batches, "validation": batches[:1]}.items():
            write_batches(work / "inputs" / part, chosen)
            write_batches(
                work / "outputs" / part, (dataclasses.replace(b, arrays=reference(b.arrays)) for b in chosen)
            )
        metrics = measure(Session((measured or model).SerializeToString()), work / "inputs", work / "outputs")
        inputs, outputs = stages.add(work / "inputs"), stages.add(work / "outputs")
        golden = stages.call(SampledGolden(inputs, outputs, stages.add(work / "measured"))).artifact

        built, built_for = Artifact(), {}
        if TRAITS[backend].builds:  # TensorRT proper cannot build without a GPU, so its file is RTX's too
            probe = stages.call(Probe("tensorrt-rtx")).artifact
            result = stages.call(Build("tensorrt-rtx", lowered, described, probe, self.compute_capability))
            built, built_for = result.artifact, result.info.built_for
        record = GraphRecord(signature=signature, metrics=metrics, built_for=built_for | dict(says))
        return lowered | built | golden.under("golden"), record


def flip(file, position=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    file.write_bytes(data)


def rewritten(release, folder, graph=None, change=lambda case: None):
    """A whole copy of a release, with another graph in it or with each case's JSON changed."""
    copy = shutil.copytree(release, folder)
    if graph:
        onnx.save(graph, copy / "model.onnx")
    for file in copy.glob("golden/*.json"):
        change(case := json.loads(file.read_text()))
        file.write_text(json.dumps(case))
    manifest = unseal((copy / "manifest.json").read_bytes(), "")
    for path, file in manifest["files"].items():
        file.update(sha256=file_sha256(copy / path), size=(copy / path).stat().st_size)
    (copy / "manifest.json").write_bytes(seal(manifest))
    return copy
