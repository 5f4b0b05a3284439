"""Every word that we say to a model."""

# "Reply now" makes a model guess, and a wrong answer is worse than none.
# "Go on from there" comes back in the reply, as "continuing from where I left off".
NUDGE = "Finish any remaining steps briefly, then give your final answer."
# With nothing to carry, there are no steps to finish, and a model that is told to finish them guesses.
FROM_SCRATCH = "Work it out briefly, one step at a time, then give your final answer."
DRAFT = "Finish any remaining steps briefly, and state the results in words. The JSON comes later."
# For a stored turn, where the nudge is an instruction and has no earlier message to point to.
NUDGE_AS_INSTRUCTION = "Keep your thinking short, and finish what was asked, in the form it was asked for."
# With tools on offer, "final answer" makes a model end the job and claim the steps that were left.
NEXT_STEP = (
    "Take the next step. If anything that I asked for is not done yet, make the tool call for it. "
    "If all is done, reply."
)
# With thinking off, a small model tends to write its call without the tags that the server looks for.
WITH_TOOLS = " To use a tool, follow the call format in your instructions exactly, with any tags it requires."
AFTER_TOOL = "The tool calls above have run, and no others. "
SILENCE = "STAY_SILENT"
MAY_BE_SILENT = f" Only if all is done and you were told to say nothing, reply with just {SILENCE}."
# In place of carried reasoning: several upstreams refuse an empty assistant message.
PLACEHOLDER = "Let me think about that."
CARRIED_IN_USER = "\n\nYour reasoning so far:\n"

# What was wrong with a retry, by the guard that it failed.
CORRECTIONS = {
    # Most open models know this tag, and a small one finds it only when it is named, best as the last word.
    "call_as_text": (
        "Make that call now, with no other text. If your instructions put calls in tags such as "
        "<tool_call></tool_call>, your reply must start with the opening tag: <tool_call>"
    ),
    # Told to make that call, a model makes it, although it has run.
    "repeat_as_text": f"That call has already run, and its result is above. {NEXT_STEP}",
    "repeated_call": f"That call has already run, and its result is above; do not repeat it. {NEXT_STEP}",
    "other_role": f"You wrote that yourself; it came from no tool, and not from me. {NEXT_STEP}",
    "unchecked_call": (
        "That call was not run, because it may repeat one that has. "
        "Say what the tool results above show to be done, and what is still to do."
    ),
    "bad_arguments": "The arguments of that call were not valid JSON, so nothing ran. Make the call again.",
    "missing_call": "This turn needs a call to the required tool, and there was none. Make that call.",
    "bad_format": "That was not JSON in the required format. Reply with only the JSON.",
    "cut_off": "That was cut off by the token limit. Give it again, complete and as short as you can.",
}
