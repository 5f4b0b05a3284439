"""The markup that models write around thoughts and calls. It reaches us when a server's parser misses it."""

import re
from typing import NamedTuple


class ThinkTags(NamedTuple):
    family: str
    opener: str
    closer: str
    closes_answers: bool = False  # The same tag ends other parts, so what stands before it need not be a thought.


THINK_TAGS = (
    ThinkTags("DeepSeek, Qwen, GLM and most others", "<think>", "</think>"),
    ThinkTags("Claude", "<thinking>", "</thinking>"),
    ThinkTags("Gemini", "<thought>", "</thought>"),
    ThinkTags("Bedrock", "<reasoning>", "</reasoning>"),
    ThinkTags("MiniMax", "<mm:think>", "</mm:think>"),
    ThinkTags("Seed", "<seed:think>", "</seed:think>"),
    ThinkTags("Hunyuan 3", "<think:opensource>", "</think:opensource>"),
    ThinkTags("K2 Horizon", "<ifm|think>", "</ifm|think>"),
    ThinkTags("K2 Horizon, medium effort", "<ifm|think_fast>", "</ifm|think_fast>"),
    ThinkTags("K2 Horizon, low effort", "<ifm|think_faster>", "</ifm|think_faster>"),
    ThinkTags("Kimi", "\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ThinkTags("Kimi K3", "<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ThinkTags("Mistral", "[THINK]", "[/THINK]"),
    ThinkTags("Gemma 4", "<|channel>thought", "<channel|>"),
    ThinkTags("gpt-oss", "<|channel|>analysis<|message|>", "<|end|>", closes_answers=True),
    ThinkTags("Cohere", "<|START_THINKING|>", "<|END_THINKING|>"),
    ThinkTags("Apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    ThinkTags("Inkling", "<|content_thinking|>", "<|end_message|>", closes_answers=True),
    ThinkTags("Muse Glimmer", "to=self<|message|>", "<|eom|>", closes_answers=True),
)

# Tokens that end a turn or a part of it. Before any answer they are leftovers, as a closing think tag is.
CONTROL_TOKENS = {
    "Qwen": ("<|im_end|>", "<|endoftext|>", "</tool_call>"),
    "DeepSeek": ("<\uff5cend\u2581of\u2581sentence\uff5c>",),
    "Llama": ("<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    "Mistral": ("</s>",),
    "GLM": ("<|user|>", "<|assistant|>", "<|observation|>"),
    "Gemma": ("<end_of_turn>", "<eos>", "<turn|>", "<tool_call|>"),
    "gpt-oss": ("<|return|>", "<|call|>", "<|start|>assistant", "<|channel|>final<|message|>"),
    "Kimi": ("<|tool_calls_section_end|>", "[EOS]", "[EOT]"),
    "Kimi K3": ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>", "<|end_of_msg|>"),
    "Cohere": ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    "Inkling": ("<|message_model|>", "<|content_text|>", "<|content_model_end_sampling|>"),
    "Muse Glimmer": ("to=user<|message|>",),
}

# The ways in which models write a call as text. NAME stands for the tool's name.
_CALL_MARKUP = {
    "JSON": r"""["'](?:name|function|tool|tool_name)["']\s{0,9}:\s{0,9}["']NAME["']\s{0,9},\s{0,40}["'](?:arg|param|input)""",  # noqa: E501
    "JSON, name last": r"""[}\]"]\s{0,9},\s{0,40}["']name["']\s{0,9}:\s{0,9}["']NAME["']\s{0,40}}""",
    "Hermes, GLM, Hunyuan": r"""<(?:ifm\|)?tool_call(?::\w{1,20})?>\s{0,9}(?:{\s{0,40}"name"\s{0,9}:\s{0,9}")?NAME""",
    "Qwen Coder, MiniMax, DSML": r"""<(?:\w{1,9}:|\uff5cDSML\uff5c ?)?(?:function|invoke)(?:=| name=")NAME""",
    "Mistral": r"\[TOOL_CALLS\]\s{0,9}NAME",
    "gpt-oss": r"\bto=\s{0,9}NAME",
    "DeepSeek V3, Kimi": r"(?:tool.sep.>|tool.call.begin[|\uff5c]>)\s{0,9}NAME",
    "Kimi K3": r'\|>\s{0,9}call tool="NAME',
    "Apertus": r'<\|tools_prefix\|>\s{0,9}\[\s{0,9}{\s{0,9}"NAME',
    "Gemma 4": r"\bcall:NAME\s?{",
    "Llama, LFM, OLMo": r"<(?:\|(?:python_tag|python_start|tool_call_start)\||function_calls)>\s{0,9}\[?NAME[(.]",
    "ours, in a correction": r"^I called NAME with ",
    # Only as the bare last line: in a fence or amid prose, it is likelier an example, which must not be run.
    "Python": r"^[ \t\[]{0,9}NAME\(\s{0,40}(?:\w{1,64}\s?=[^=]|{).{0,4000}\)\]?\s{0,9}\Z",
}
WRITTEN_CALLS = tuple(
    re.compile(pattern.replace("NAME", r"(?:functions\.)?([\w.-]{1,128})"), re.MULTILINE)
    for pattern in _CALL_MARKUP.values()
)

# Text in which the model goes on as the user or as a tool. The server has removed the token before the role's name.
_RESULT_TAG = r"(?:tool_(?:response|result)|function_results)"
_ROLE_START = rf"(?:(?:user|tool|system)\n|<{_RESULT_TAG}>|\[TOOL_RESULTS\])"
OTHER_ROLE = re.compile(rf"\A{_ROLE_START}|</{_RESULT_TAG}>\Z")
_CALL_END = r"[}\]]|</(?:tool_call|function|function_calls|invoke)>"
_OTHER_ROLE_AFTER_CALL = re.compile(rf"({_CALL_END})\s{{0,9}}{_ROLE_START}")

ANY_OPENER = "|".join(re.escape(tags.opener) for tags in THINK_TAGS)
ANY_CLOSER = "|".join(re.escape(tags.closer) for tags in THINK_TAGS if not tags.closes_answers)


def without_made_up_reply(text: str) -> str:
    """A server does not stop a model at a call that it failed to parse, so the model may answer that call itself."""
    found = _OTHER_ROLE_AFTER_CALL.search(text)
    return text[: found.end(1)] if found else text
