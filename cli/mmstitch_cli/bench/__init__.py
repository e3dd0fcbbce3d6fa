"""`mmstitch bench`."""
