"""The likely causes of a difference, and what to set for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    """Why two servers may differ."""

    name: str  # for programs
    summary: str
    remedy: str


IMAGE_OPTIONS = Cause(
    "image_options",
    "other image options",
    "Give all three services the --image-options that match vLLM's --mm-processor-kwargs.",
)
VIDEO_OPTIONS = Cause(
    "video_options",
    "other video options",
    "Give all three services the --video-options that match vLLM's --media-io-kwargs and "
    "--mm-processor-kwargs.",
)
CHAT_TEMPLATE = Cause(
    "chat_template",
    "another chat template",
    "vLLM's --chat-template and --default-chat-template-kwargs do not reach our prompt. Save that "
    "template as chat_template.jinja in the folder that --model names, and send the arguments as "
    "chat_template_kwargs.",
)
TOKENIZER = Cause(
    "tokenizer",
    "the same text is split into other tokens",
    "Give the tokenizer --tokenizer-mode transformers. If it has that, check --model and "
    "--revision.",
)
CONTROL_TOKENS = Cause(
    "control_tokens",
    "a message spells a control token, which vLLM obeys and we keep as text",
    "If your clients mean it as one, list it in the tokenizer's --allowed-control-tokens.",
)
TOWER = Cause(
    "tower",
    "other tower weights, or other pixels",
    "Give all three services the --model and --revision that vLLM has. If they have them, check "
    "the encoder's --dtype, and the image settings that change no size.",
)
LANGUAGE_MODEL = Cause(
    "language_model",
    "another language model",
    "The answers differ without an image too. Start the vLLM behind --backend-url with the stock "
    "server's model, --revision, --dtype and --quantization.",
)
PARSERS = Cause(
    "parsers",
    "the same tokens are parsed into another reply",
    "Start the vLLM behind --backend-url with the stock server's --tool-call-parser and "
    "--reasoning-parser.",
)
REFUSED = Cause(
    "refused",
    "the gateway refuses what vLLM answers",
    "Set the flag that its message names. Without one, see docs/api.md for what is refused.",
)
