from pipeline.scheduler.usercode.importing import imported_from


def imported(folder, entry):
    """A block in which `module:name` comes from the folder, with no watch over it."""
    return imported_from([folder], {path.name.removesuffix(".py") for path in folder.iterdir()}, entry)
