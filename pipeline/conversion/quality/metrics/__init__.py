"""The metrics of a task: from outputs and labels to a score, and to the drop between two."""
