"""What an output serves: listing it, comparing it with another's, and promoting it to another."""
