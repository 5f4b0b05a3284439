"""Every word that we say to a model."""

# "Reply now" makes a model guess, and a wrong answer is worse than none.
NUDGE = "Go on from there without starting over, and finish what was asked, in the form it was asked for."
# For a stored turn, where the nudge is an instruction and has no earlier message to point to.
NUDGE_AS_INSTRUCTION = "Keep your thinking short, and finish what was asked, in the form it was asked for."
AFTER_TOOL = " If the work is already done, say so in one line."
# In place of carried reasoning: several upstreams refuse an empty assistant message.
PLACEHOLDER = "Let me think about that."
CARRIED_IN_USER = "\n\nYour reasoning so far:\n"

# What was wrong with a retry, by the check that it failed.
CORRECTIONS = {
    "call_as_text": "That tool call was written as text, so nothing ran. Make a real tool call.",
    "repeated_call": "That call has already run, and its result is above. Use the result; do not repeat the call.",
    "unchecked_call": "That call was not run, because it may repeat one that has. Use the tool results above.",
    "bad_arguments": "The arguments of that call were not valid JSON, so nothing ran. Make the call again.",
    "missing_call": "This turn needs a call to the required tool, and there was none. Make that call.",
    "bad_format": "That was not JSON in the required format. Reply with only the JSON.",
    "cut_off": "That was cut off by the token limit. Give it again, complete and as short as you can.",
}
