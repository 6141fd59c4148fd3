"""Turns whatever list a dataset ships into paths at the origin. Runs in the command's process.

    reader, reading                           the entry point, which joins the following
    stream, limits                            bytes to text, and what sort of file it is
    text, dialects, document, tabular, yolo   each format to a `table` of fields
    detect, survey                            which fields are paths, and where: tried on a sample
    judge, hints, explain                     whether that guess may stand, and what to say
    resolve, spelling, view, folders          every entry to its files
    feed                                      the files to a plan

Nothing acts on an entry but to ask a `view` whether it exists. Only `feed` needs a daemon.
"""
