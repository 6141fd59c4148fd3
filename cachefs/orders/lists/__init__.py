"""Turns whatever list a dataset ships into paths at the origin. Runs in the command's process.

    reader, reading                        the entry point, which joins the following
    stream, limits                         bytes to text: compression, encodings
    text, dialects, document, database     text, JSON and SQLite to a `table` of fields
    detect, survey, subfolders, explain    which fields are paths, and where: tried on a sample
    resolve, spelling, placement, folders  every entry to its files
    feed, tally                            the files to a plan, and the count of the rest

Nothing here knows a dataset by name, or acts on an entry other than by asking a `view` whether such
a path exists. Only `feed` needs a daemon.
"""
