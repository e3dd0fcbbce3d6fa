"""What the commands write to standard error."""

import logging

ERROR_PREFIX = "error: "


def start_logging(level: str) -> None:
    """`level` is for our own messages. Libraries speak up from warnings on."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("mmstitch", "mmstitch_tokenizer", "mmstitch_encoder", "mmstitch_gateway"):
        logging.getLogger(package).setLevel(level.upper())
