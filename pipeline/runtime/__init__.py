"""All that a serving machine needs: reading, verifying and running a release. Nothing here builds."""
