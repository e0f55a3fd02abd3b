"""What a coding agent retains after a cut, over the calls of real runs whose history exceeds the budget."""

import re
from collections import defaultdict

from peers.cells import format_percent, format_size_cells
from peers.messages import (
    count_billed_tokens,
    count_messages,
    find_request_ends,
    get_text,
    get_tool_calls,
    iter_rows,
    join_texts,
)
from peers.session import Session

# The newest user messages are expected, up to this fraction of the budget.
USER_MESSAGE_RATIO = 0.2
MAX_EDITED_FILES = 20
# A shorter line could match by coincidence.
MIN_LINE_LENGTH = 20


def remove_whitespace(text):
    """Return `text` without whitespace and backslashes, which quoting may change."""
    return re.sub(r"[\s\\]+", "", text)


def render_request(messages):
    """Return a line for each tool call, which starts with the tool's name, followed by all the text."""
    calls = [f"{call.name} {call.arguments}" for message in messages for call in get_tool_calls(message)]
    return "\n".join([*calls, join_texts(messages)])


def iter_newest_user_texts(messages, max_tokens):
    for message in reversed(messages):
        if message["role"] == "user":
            max_tokens -= count_messages([message])
            if max_tokens < 0:
                return
            yield get_text(message)


def list_latest_edits(run, end):
    """Return the last edit before the index `end` of each recently edited file."""
    edits_by_path = {}
    for edit in reversed(run["edits"]):
        if edit["index"] < end:
            edits_by_path.setdefault(edit["path"], edit)
    return list(edits_by_path.values())[:MAX_EDITED_FILES]


def compile_tool_name_pattern(messages):
    names = {call.name for message in messages for call in get_tool_calls(message)}
    return re.compile(rf"(?<![\w/.-])({'|'.join(map(re.escape, sorted(names)))})(?![\w/.-])")


def is_edit_recorded(edit, text, tool_name_pattern):
    """Return whether a line of `text` names the file of `edit`, and the nearest tool name before it is the edit's."""
    _, _, file_name = edit["path"].rpartition("/")
    for match in re.finditer(re.escape(file_name), text):
        line_prefix = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
        if line_prefix.startswith(edit["tool"] + " {") or edit["tool"] in tool_name_pattern.findall(line_prefix)[-1:]:
            return True
    return False


def iter_replaced_lines(run, end):
    """For each text that the message at `end` replaces, yield those of its lines that occur in the history."""
    for replaced in run["replaced_texts"]:
        if replaced["index"] == end:
            history_text = remove_whitespace(join_texts(run["messages"][:end]))
            lines = map(remove_whitespace, replaced["text"].splitlines())
            known_lines = [line for line in lines if len(line) >= MIN_LINE_LENGTH and line in history_text]
            if known_lines:
                yield known_lines


def replay_run(fitter, run, max_tokens, samples):
    """Fit each request of `run`, and append the measurements to the lists in `samples`."""
    tool_name_pattern = compile_tool_name_pattern(run["messages"])
    session = Session(fitter, max_tokens)
    previous_request = []
    previous_output = []
    for end in find_request_ends(run["messages"]):
        request = run["messages"][:end]
        output = session.fit_messages(request)
        if count_messages(request) > max_tokens:
            text = render_request(output)
            compact_text = remove_whitespace(text)
            user_texts = iter_newest_user_texts(request, USER_MESSAGE_RATIO * max_tokens)
            samples["user"] += [remove_whitespace(user_text) in compact_text for user_text in user_texts]
            samples["edits"] += [
                is_edit_recorded(edit, text, tool_name_pattern) for edit in list_latest_edits(run, end)
            ]
            for plan in [plan for plan in run["plans"] if plan["index"] < end][-1:]:
                samples["plan"] += [remove_whitespace(item) in compact_text for item in plan["open_items"]]
            for lines in iter_replaced_lines(run, end):
                samples["replaced"].append(all(line in compact_text for line in lines))
            samples["size"].append(count_messages(output) / max_tokens)
            samples["billed"].append(count_billed_tokens(previous_output, output))
            samples["billed_uncut"].append(count_billed_tokens(previous_request, request))
        previous_request = request
        previous_output = output


def measure_runs(fitter, max_tokens):
    samples = defaultdict(list)
    for run in iter_rows("agent_runs"):
        replay_run(fitter, run, max_tokens, samples)
    return {
        "User messages, %": format_percent(samples["user"]),
        "Edited files, %": format_percent(samples["edits"]),
        "Open plan items, %": format_percent(samples["plan"]),
        "Text of the next edit, %": format_percent(samples["replaced"]),
        **format_size_cells(samples["size"]),
        "Bill, % of uncut": format_percent([sum(samples["billed"]) / sum(samples["billed_uncut"])]),
    }
