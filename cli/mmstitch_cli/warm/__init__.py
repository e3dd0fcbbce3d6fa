"""`mmstitch warm`: from sources, to items, to lines of a report."""
