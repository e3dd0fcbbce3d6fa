"""The `mmstitch` command. The only package that imports the services, and lazily."""
