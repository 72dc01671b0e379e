"""What a run did: its rows, their Arrow files, and the views of them for people."""
