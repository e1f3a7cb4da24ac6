"""Relay's side of RSP, for `Market`, `purvey dev`, `purvey order` and `purvey check`.

It shares no code with the server, so a protocol error in one is detected by the other.
The modules that `Market` imports must not need the `cli` extra.
"""
