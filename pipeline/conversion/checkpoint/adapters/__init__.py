"""PEFT adapters as sources: finding the base, merging, and the unmerged model that is the truth."""
