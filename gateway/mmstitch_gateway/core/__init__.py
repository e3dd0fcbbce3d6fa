"""The steps of a request, the same for every frontend. It knows no transport and no JSON."""
