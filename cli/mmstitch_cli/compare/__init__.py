"""`mmstitch compare`: is a gateway as exact as stock vLLM, and does it pay?"""
