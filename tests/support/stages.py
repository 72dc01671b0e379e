import asyncio
from contextlib import closing
from pathlib import Path
from unittest.mock import AsyncMock

from pipeline.conversion.recipe import prepare
from pipeline.fleet.model_steps import ModelSteps
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.execution import Execution, run_stage
from pipeline.scheduler.history import History
from pipeline.scheduler.inputs.listing import Listings
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.resolver import Resolver
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import digest_of
from pipeline.zoo.schema import Model

_ANY_MODEL = Model(name="model", source="/model.pt", targets=("any",), tolerance={})


class LocalStages:
    """The product's own steps, with an executor that runs stages here and lets their errors through.

    `call(stage)` runs one stage, and `recipe(lower, model, ...)` one step of the recipe.
    """

    def __init__(self, folder, threads=1):
        self.root = Path(folder)
        self.cache = Cache(str(self.root / "output"))
        self.node_cache = NodeCache(self.root / "node", 2**40)
        self.threads = threads
        self.ran = []
        self._results = {}

    def call(self, stage):
        key = digest_of(stage.key_parts())
        if key not in self._results:
            with closing(Workspace(self.cache, self.node_cache, self.threads)) as workspace:
                self._results[key] = run_stage(stage, workspace).result_as(stage.info_type)
            self.ran.append(stage)
        return self._results[key]

    def recipe(self, function, *arguments):
        resolver = Resolver(self.cache, Listings({}, self.root), executor=self)
        steps = ModelSteps(_ANY_MODEL, resolver, History(self.cache, _ANY_MODEL.name), observer=AsyncMock())
        return asyncio.run(function(steps, *arguments))

    def prepare(self, model):
        """The one graph of the model."""
        [graph] = self.recipe(prepare, model).graphs.values()
        return graph

    def add(self, folder):
        """The folder's files as an artifact."""
        return self.cache.add_folder(Path(folder))

    def folder(self, artifact):
        """An artifact's files, or a result's, on disk."""
        artifact = getattr(artifact, "artifact", artifact)
        folder = self.root / "opened" / artifact.digest
        if not folder.exists():
            folder.mkdir(parents=True)
            for path, blob in artifact.files.items():
                self.cache.download(blob, folder / path)
        return folder

    async def execute(self, job, on_start):
        return Execution(self.call(job.stage))

    is_cluster = False

    async def has(self, pin):
        return False
