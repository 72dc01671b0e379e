"""What users' code has left in this process."""

# Nobody can list all that such code may have patched, so the process serves no further stage.
code_has_run = False
variables_read: set[str] = set()  # the code may have printed their values
