"""Starting and resuming runs. Start reading at launch.py."""
