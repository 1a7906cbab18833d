"""The eaic command: arguments in, report out."""
