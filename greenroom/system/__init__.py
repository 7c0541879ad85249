"""This machine: its home folder, processes, devices, waiting and progress."""
