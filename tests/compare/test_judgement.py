"""What counts as the same answer, what a prompt's difference is blamed on, and what pays."""

from types import SimpleNamespace

import pytest
import torch

from mmstitch_cli.compare.agreement import Verdict, compare_answers, default_tolerance
from mmstitch_cli.compare.answers import parse_answer
from mmstitch_cli.compare.cases import Case
from mmstitch_cli.compare.differences import prompt_difference
from mmstitch_cli.compare.payoff import Mix, estimate_payoff
from mmstitch_cli.compare.timing import Times, Timings

SURE = {"The": -0.1, "A": -3.0, "It": -4.0}
TIED = {" red": -0.75, " pink": -0.875, " big": -3.0}
TIED_OTHER_WAY = {" red": -0.875, " pink": -0.75, " big": -3.0}


def answer(*steps, text=None):
    """The greedy answer, given each step's log-probabilities."""
    entries = []
    for step in steps:
        top = [{"token": token, "logprob": logprob} for token, logprob in step.items()]
        entries.append(max(top, key=lambda entry: entry["logprob"]) | {"top_logprobs": top})
    message = {"content": text or "".join(entry["token"] for entry in entries)}
    return parse_answer({"choices": [{"message": message, "logprobs": {"content": entries}}]})


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (answer(SURE, TIED), Verdict.SAME),
        (answer(SURE | {"It": -4.125}, TIED), Verdict.SAME),
        (answer(SURE, TIED_OTHER_WAY, SURE), Verdict.NEAR_TIE),
        # vLLM was torn, and we were not.
        (answer(SURE, {" red": -2.0, " pink": -0.2, " big": -3.0}), Verdict.OTHER_TOKENS),
        (answer(SURE, {" green": -0.75, " red": -0.8, " big": -3.0}), Verdict.OTHER_TOKENS),
        (answer(SURE), Verdict.OTHER_TOKENS),
        # Another tower, which a near-tie or an easy question would hide.
        (answer({"The": -0.6, "A": -1.5, "It": -4.0}, TIED_OTHER_WAY), Verdict.OTHER_LOGPROBS),
        (answer({"The": -0.6, "A": -1.5, "It": -4.0}, TIED), Verdict.OTHER_LOGPROBS),
        (answer(SURE, TIED, text="<think>The red"), Verdict.OTHER_TEXT),
        # A gateway that gives no log-probabilities.
        (answer(text="The red"), Verdict.SAME),
        (answer(text="The pink one"), Verdict.NEAR_TIE),
        (answer(text="The big one"), Verdict.OTHER_TOKENS),
        (answer(text="The red one"), Verdict.OTHER_TOKENS),
    ],
)
def test_only_rounding_is_forgiven(ours, verdict):
    assert compare_answers(ours, answer(SURE, TIED), tolerance=0.1).verdict is verdict


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float32, 0.08)])
def test_the_tolerance_follows_the_logits_precision(dtype, tolerance):
    logits = 5 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    logprobs, tokens = logits.to(dtype).float().log_softmax(0).topk(5)
    step = dict(zip(map(str, tokens.tolist()), logprobs.tolist(), strict=True))
    assert default_tolerance(answer(text="none"), answer(step)) == tolerance


WORDS = ["<image>", "\n", "\n\n", "1", "<think>", "<", "think>", "Hi", "<row>"]
IMAGE, VIDEO = {"image_url": "sha256:0"}, {"video_url": "sha256:0"}


@pytest.mark.parametrize(
    ("parts", "ours", "theirs", "cause"),
    [
        ([IMAGE, "\n\n1"], [0, 0, 2, 3], [0, 0, 1, 1, 3], "tokenizer"),
        (["<think>"], [7, 5, 6], [7, 4], "control_tokens"),
        ([IMAGE], [0, 0, 0, 0, 7], [0, 0, 7], "image_options"),
        ([VIDEO], [0, 0, 0, 0, 7], [0, 0, 7], "video_options"),
        ([IMAGE], [0, 0, 0, 7], [1, 0, 0, 0, 7], "chat_template"),
        (["Hi"], [7, 1, 1], [7], "chat_template"),
    ],
)
def test_a_prompts_difference_gets_its_cause(parts, ours, theirs, cause):
    server = SimpleNamespace(detokenize=lambda ids: "".join(WORDS[i] for i in ids))
    case = Case("", {"messages": [{"role": "user", "content": parts}]})
    servers = SimpleNamespace(gateway=server, vllm=server)
    assert prompt_difference(case, ours, theirs, servers).cause.name == cause


TIMINGS = Timings(
    new=Times(gateway=[1.2], vllm=[1.0]),
    repeated=Times(gateway=[0.2], vllm=[0.2]),
    text=Times(gateway=[0.1], vllm=[0.1]),
)


@pytest.mark.parametrize(
    ("mix", "ratio", "fleet_ratio", "verdict"),
    [
        (Mix(1, 0), 1000 / 1200, 1000 / 1200, "would not pay: no image repeats"),
        (Mix(1, 0.2), 840 / 1000, 1, "would not pay: even if"),
        (Mix(0.5, 0.8), 230 / 250, 550 / 250, "would not pay in front of one vLLM server"),
        (Mix(0, 0), 1, 1, "would not pay: no request has an image"),
    ],
)
def test_the_estimate_weighs_each_time_by_its_share(mix, ratio, fleet_ratio, verdict):
    payoff = estimate_payoff(TIMINGS, mix)
    assert (payoff.ratio, payoff.fleet_ratio) == pytest.approx((ratio, fleet_ratio))
    assert payoff.break_even_share == pytest.approx(0.2)
    assert verdict in payoff.verdict


def test_it_pays_only_on_times_that_were_taken():
    faster = Timings(new=Times([1.0], [1.5]), repeated=Times([0.2], [0.4]))
    assert "would pay, even" in estimate_payoff(faster, Mix(1, 0.5)).verdict
    assert estimate_payoff(faster, Mix(0.5, 0.5)) is None
