"""The gateway: the platform's HTTP API and its pages. It keeps no state of its own."""
