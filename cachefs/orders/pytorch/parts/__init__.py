"""Samples that lie inside large files: learning which bytes each needs, and fetching those ahead.

The mount tells what the kernel read for each thread (`..reads`). That shows where samples start
(`layout`), and since files are mostly written in the order of their indices, where the others do
(`tracks`). Each epoch's order then becomes a plan of parts (`plans`), which is read into the page
cache just ahead of the workers (`pages`), for as long as that is worth its cost (`audit`). Nothing
here knows any file format.
"""
