"""The `greenroom` command: a module for each verb, imported only when it is called."""
