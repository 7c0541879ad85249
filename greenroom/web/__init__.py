"""The gateway: the HTTP door to the platform. It keeps no state of its own."""
