"""The optional tier between the local store and the origin: Redis or Valkey, shared by machines.

`admission` runs before mounting, and `tier` in the keeper. Only a mount with --shared imports
`tier`, and with it redis-py.
"""
