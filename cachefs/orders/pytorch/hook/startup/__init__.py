"""The one folder that `cachefs run` puts on PYTHONPATH. It must offer no other module."""
