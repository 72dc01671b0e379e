import asyncio
import json
from pathlib import Path

from pipeline.scheduler.cache import Cache
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.inputs.code_files import find_code
from pipeline.scheduler.inputs.listing import list_source
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact, Result, digest_of


class LocalStages:
    """Runs stages in this process on a folder cache. It is also the `Steps` that a recipe takes.

    `call(stage)` runs one stage, `recipe(prepare, model)` a recipe; a stage's errors are raised as they are.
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
            workspace = Workspace(self.cache, self.node_cache, self.threads)
            try:
                info = json.loads(json.dumps(stage.run(workspace)))
                self._results[key] = Result(workspace.commit(), info)
            finally:
                workspace.close()
            self.ran.append(stage)
        return self._results[key]

    def recipe(self, function, *arguments):
        return asyncio.run(function(self, *arguments))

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

    async def run(self, stage, **labels):
        return self.call(stage)

    async def fetch(self, uri, part):
        return self.call(list_source(uri, {}))

    async def code(self, reference, args):
        found = find_code(reference, self.root)
        files = Artifact()
        for listing in reversed(found.folders):
            files |= self.call(listing).artifact
        return Code(files, found.entry, args, found.packages, found.roots)
