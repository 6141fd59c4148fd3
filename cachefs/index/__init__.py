"""Turns whatever list a dataset ships into paths at the origin. Runs in the command's process.

    stream                      bytes to text: compression, encodings
    text, document, database    text, JSON and SQLite to tables of named fields
    detect, survey              which fields are paths, and under which folder: tried on a sample
    resolve, spelling, folders  every entry to its files
    reader                      the entry point, which joins these

Nothing here knows a dataset by name, talks to the daemon (see `view`), or acts on an entry other
than by asking whether such a path exists.
"""
